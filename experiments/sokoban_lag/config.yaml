defaults:
  - override /method: combine
  - override /env: sokoban
  - override /engine: transformers
  - override /model: smollm2_135m

experiment:
  claim: The default Sokoban run still solves at least 0.80 of its held-out layouts when samples may be two updates old.

steps: 70
train:
  decay_steps: 70
  max_lag: 2

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: "0"

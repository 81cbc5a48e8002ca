defaults:
  - override /method: combine
  - override /env: sokoban
  - override /engine: transformers
  - override /model: smollm2_135m

experiment:
  claim: The default run solves at least 0.80 of the held-out layouts, as the mean of three seeds, and no seed is under 0.70.

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2

defaults:
  - override /method: combine
  - override /env: scripted_user
  - override /engine: transformers
  - override /model: smollm2_135m

experiment:
  claim: With combine, a second user's words take warm first replies from at most 0.4 to at least 0.8 in 240 conversations.

env:
  preference: warm
train:
  lr: 5e-4
eval:
  episodes: 32

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: "0"

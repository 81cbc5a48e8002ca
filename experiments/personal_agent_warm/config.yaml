defaults:
  - override /method: combine
  - override /env: scripted_user
  - override /engine: transformers
  - override /model: smollm2_135m

experiment:
  claim: The recipe of personal_agent also teaches a second user's preference, for a warm phrase.

env:
  preference: warm
eval:
  episodes: 32

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: "0"

defaults:
  - override /method: combine
  - override /env: scripted_user
  - override /engine: transformers
  - override /model: smollm2_135m

experiment:
  claim: With combine, a second user's words teach the policy a warm phrase. The recorded run does not bear this out.

env:
  preference: warm
method:
  rl_weight: 0.2  # nearly every verdict is bad at first, and those alone only blur the policy
train:
  lr: 5e-4
sampling:
  max_tokens: 32
eval:
  episodes: 32

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: "0"

defaults:
  - override /method: rl
  - override /env: frozenlake
  - override /engine: transformers
  - override /model: smollm2_135m

experiment:
  claim: On ice that does not slip, GRPO on outcomes alone gains at least 0.3 on held-out maps.

steps: 10
eval:
  every: 5
reward:
  verdicts: false
  hints: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2

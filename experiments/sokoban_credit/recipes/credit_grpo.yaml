defaults:
  - override /method: grpo

steps: 110
train:
  lr: 1.5e-3
  decay_steps: 120

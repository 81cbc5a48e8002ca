defaults:
  - override /method: sft

steps: 70  # a little over two passes
train:
  optimizer: muon
  lr: 1.5e-3
  decay_steps: 75
  tasks_per_step: 16

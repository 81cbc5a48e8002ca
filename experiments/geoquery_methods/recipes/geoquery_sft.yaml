defaults:
  - override /method: sft

steps: 35  # a little over one pass
train:
  optimizer: muon
  lr: 1.5e-3
  decay_steps: 39
  tasks_per_step: 16

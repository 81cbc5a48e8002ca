defaults:
  - override /method: rl

steps: 44
reward:
  verdicts: false  # with a verdict of -1 for each failed query, dev accuracy fell to 0
sampling:
  temperature: 0.7
train:
  optimizer: muon
  lr: 2e-4
  decay_steps: 50
  tasks_per_step: 8
  episodes_per_task: 4

defaults:
  - override /method: rl

first_stage:
  method: sft
  steps: 40
  train: {lr: 1.5e-3, decay_steps: 44, tasks_per_step: 16}
  eval: {episodes: 1}  # the second stage's step 0 scores these weights

steps: 15
reward:
  verdicts: false
train:
  optimizer: muon
  lr: 2e-4
  decay_steps: 18
  tasks_per_step: 8
  episodes_per_task: 4

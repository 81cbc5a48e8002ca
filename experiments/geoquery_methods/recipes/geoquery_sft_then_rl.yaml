defaults:
  - override /method: rl

first_stage:
  method: sft
  steps: 22
  train: {lr: 1.5e-3, decay_steps: 25, tasks_per_step: 16}
  eval: {episodes: 1}  # the second stage's step 0 scores these weights

steps: 11
reward:
  verdicts: false
train:
  optimizer: muon
  lr: 2e-4
  decay_steps: 13
  tasks_per_step: 8
  episodes_per_task: 4

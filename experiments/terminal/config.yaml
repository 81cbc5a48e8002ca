defaults:
  - override /method: combine
  - override /env: terminal
  - override /engine: transformers
  - override /model: granite4_350m

experiment:
  claim: Hints and exit codes teach Granite to do more of the held-out generated chores in a shell.

env:
  max_turns: 2
hardware:
  dtype: ${if_bf16:bfloat16,float32}
sampling:
  max_tokens: 64
steps: 8
eval:
  every: 1000  # only the first step and the last
  episodes: 48
train:
  optimizer: muon
  lr: 5e-4
  beta1: 0.5
  tasks_per_step: 16
  episodes_per_task: 1

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0

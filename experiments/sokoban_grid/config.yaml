defaults:
  - override /method: combine
  - override /env: sokoban
  - override /engine: transformers
  - override /model: smollm2_135m

experiment:
  claim: Shown the raw grid, the policy solves 0.80 of the boards of held-out layouts within an hour on two cores.

env:
  view: grid
  hold_out: layout
hardware:
  dtype: ${if_bf16:bfloat16,float32}
steps: 150
eval:
  every: 25
  episodes: 128  # more than there are, so all held-out boards
train:
  lr: 1.2e-3
  beta1: 0.9
  decay_steps: 165
  tasks_per_step: 10

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: "0"

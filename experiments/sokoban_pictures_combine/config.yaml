defaults:
  - override /method: combine
  - override /env: sokoban
  - override /engine: transformers
  - override /model: smolvlm_256m

experiment:
  claim: From verdicts and hints alone, a policy that sees only a picture solves most boards of held-out layouts.

env:
  view: picture
  hold_out: layout
model:
  picture_side: 256  # a cell is then one of 16 picture tokens
hardware:
  dtype: ${if_bf16:bfloat16,float32}
steps: 240
eval:
  every: 60
  episodes: 128  # more than there are, so all held-out boards
train:
  lr: 2.5e-3
  weight_decay: 3.0
  beta1: 0.9
  decay_steps: 250
  tasks_per_step: 12
  episodes_per_task: 1
method:
  group_weight: 0.0  # a group of one has nothing to compare
  entropy_weight: 0.8

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: "0,1,2"

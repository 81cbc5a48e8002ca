defaults:
  - override /method: sft
  - override /env: sokoban
  - override /engine: transformers
  - override /model: smolvlm_256m

experiment:
  claim: From the picture alone, the policy solves 0.75 of the boards of held-out layouts within 30 minutes on two cores.

env:
  view: picture
  hold_out: layout
  grounding: true
model:
  picture_side: 256  # a cell is then one of 16 picture tokens
hardware:
  dtype: ${if_bf16:bfloat16,float32}
sampling:
  max_tokens: 48
steps: 300
eval:
  every: 150
  episodes: 128  # more than there are, so all held-out boards
train:
  lr: 2e-3
  weight_decay: 3.0
  picture_noise: 0.4
  beta1: 0.9
  decay_steps: 310
  tasks_per_step: 12

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: "0,1,2"

defaults:
  - override /method: combine
  - override /env: sokoban
  - override /engine: transformers
  - override /model: smolvlm_256m

experiment:
  claim: From the picture alone, the policy solves 0.75 of the boards of held-out layouts within 30 minutes on two cores. Not reached.

env:
  view: picture
  hold_out: layout
model:
  picture_side: 256  # a cell is then one of 16 picture tokens
steps: 100
eval:
  every: 25
  episodes: 128  # more than there are, so all held-out boards
train:
  lr: 1.2e-3
  beta1: 0.9
  decay_steps: 110
  tasks_per_step: 10

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: "0,1,2"

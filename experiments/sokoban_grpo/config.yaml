defaults:
  - override /method: rl
  - override /env: sokoban
  - override /engine: transformers
  - override /model: smollm2_135m

experiment:
  claim: Plain GRPO, on outcomes alone, solves at least 0.80 of its training boards, where no constant move gets over 0.15.

env:
  max_moves: 2
  max_turns: 3
  end_when_stuck: false  # that, too, is the solver's knowledge
reward:
  verdicts: false
  hints: false
eval:
  split: train
  held_out_share: 0

steps: 40
method:
  entropy_weight: 0.02
train:
  lr: 1e-3
  decay_steps: 60
  episodes_per_task: 8

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2

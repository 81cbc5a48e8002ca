# @package _global_
defaults:
  - /hydra/types/env@env

env:
  _target_: claw.envs.frozenlake.FrozenLake
  name: frozenlake
  max_turns: 8
  history_turns: 0

  size: 4
  p: 0.8  # the chance that a cell is ice
  is_slippery: false
  desc: null  # one map for every seed, such as [SFF,FHF,FFG]
  view: relative  # or grid, picture
  hold_out: shown  # or layout: maps are held out by what the relative view shows
  choices: ${if_tinker:false,true}
  grounding: false  # true: a free-form reply says where things are, and then moves
  goal_reward: 1.0
  format_penalty: 0.1

steps: 20
train:
  optimizer: ${if_tinker:adamw,muon}
  lr: ${if_tinker:1e-4,2e-3}
  beta1: 0.8
  decay_steps: 30
method:
  entropy_weight: ${if_any:${method.sft_weight},0.0,${if_any:${env.grounding},0.0,${if_tinker:0.0,0.05}}}

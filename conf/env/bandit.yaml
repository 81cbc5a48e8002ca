# @package _global_
defaults:
  - /hydra/types/env@env

env:
  _target_: claw.envs.bandit.Bandit
  name: bandit

  safe_arm: Phoenix
  risky_arm: Dragon
  safe_reward: 0.1
  risky_reward: 1.0
  risky_chance: 0.25
  choices: ${if_tinker:false,true}
  format_penalty: 0.1

steps: 10
train:
  tasks_per_step: 64  # a group shares its draw, so it takes many groups to see the average
eval:  # there is one task, so nothing can be held out
  split: train
  held_out_share: 0
  temperature: 0.5
  episodes: 256
  every: 5

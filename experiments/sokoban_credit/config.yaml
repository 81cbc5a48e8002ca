# Each recipe trains for about the same time. A step of PPO costs more, for its critic.
defaults:
  - override /env: sokoban
  - override /engine: transformers
  - override /model: smollm2_135m

experiment:
  claim: On outcomes alone, the best of GRPO, GiGPO and PPO solves 0.80 of the held-out default boards.

env:
  end_when_stuck: false  # that, too, is the solver's knowledge
reward:
  verdicts: false
  hints: false

eval:
  every: 20
method:
  entropy_weight: 0.1
  discount: 0.7
train:
  tasks_per_step: 6
  episodes_per_task: 24

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      +recipe: credit_grpo,credit_gigpo,credit_ppo
      seed: 0,1,2

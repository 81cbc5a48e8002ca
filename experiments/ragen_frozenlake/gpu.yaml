# RAGEN's StarPO-S settings, with GRPO and LoRA. This has not been run.
defaults:
  - override /method: rl
  - override /env: vagen_frozenlake
  - override /hardware: gpu

experiment:
  claim: With RAGEN's settings, success rises on held-out slippery maps.

env:
  max_turns: 5
  max_actions_per_step: 5
  max_steps: 10
  action_sep: "||"
  cell_format: "{}"
  is_slippery: true
  goal_reward: 1.0
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
steps: 200
sampling:
  temperature: 1.0
  max_tokens: 400
train:
  optimizer: adamw
  lr: 1e-5  # for LoRA. The paper trains all weights
  decay_steps: null
  tasks_per_step: 8
  episodes_per_task: 16
method:
  entropy_weight: 0.001
  verdict_weight: 0
  keep_groups_share: 0.25
eval:
  episodes: 256
  temperature: 0.5

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2

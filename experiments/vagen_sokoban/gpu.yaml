# VAGEN's settings with pictures, the state reward and bi-level GAE, but with LoRA. This has not been run.
defaults:
  - override /method: ppo
  - override /env: vagen_sokoban
  - override /hardware: gpu
  - override /engine: transformers  # which pictures need

experiment:
  claim: With VAGEN's settings, success rises on held-out boards that are shown as pictures.

env:
  render_mode: vision
  prompt_format: grounding_worldmodeling
  use_state_reward: true
  format_reward: 0.5
  format_penalty: 0.0
model:
  path: Qwen/Qwen2.5-VL-3B-Instruct
steps: 300
sampling:
  temperature: 0.7
  max_tokens: 200
train:
  lr: 1e-5  # for LoRA. The paper trains all weights at 1e-6
  tasks_per_step: 128
  episodes_per_task: 1
  updates_per_batch: 4
method:
  critic_lr_factor: 10
  kl_weight: 0.001
eval:
  episodes: 128

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2

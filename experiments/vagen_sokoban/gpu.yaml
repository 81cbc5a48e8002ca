# VAGEN's GRPO settings, with LoRA and in text. This has not been run.
defaults:
  - override /method: rl
  - override /env: vagen_sokoban
  - override /hardware: gpu

experiment:
  claim: With VAGEN's GRPO settings, success rises on held-out boards that are shown as text.

env:
  format_reward: 0.5
  format_penalty: 0.0
model:
  path: Qwen/Qwen2.5-3B-Instruct
steps: 300
sampling:
  temperature: 0.7
  max_tokens: 200
train:
  lr: 1e-5  # for LoRA. The paper trains all weights at 1e-6
  tasks_per_step: 16
  episodes_per_task: 8
method:
  divide_by_deviation: true
  kl_weight: 0.001
eval:
  episodes: 128

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2

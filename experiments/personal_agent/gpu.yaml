# OpenClaw-RL's model and hyper-parameters, with LoRA. This has not been run.
defaults:
  - override /env: scripted_user
  - override /hardware: gpu
  - override /model: qwen3_4b

experiment:
  claim: With OpenClaw-RL's settings, a user's words alone teach Qwen3-4B to answer without lists.

model:
  path: Qwen/Qwen3-4B
  context_tokens: 32768
  lora_rank: 16
  lora_alpha: 32
steps: 16
sampling:
  temperature: 0.6
  max_tokens: 8192
train:
  lr: 1e-5
  beta1: 0.9
  beta2: 0.98
  weight_decay: 0.1
  tasks_per_step: 16
method:
  kl_weight: 0
reward:
  max_tokens: 4096
  votes:
    count: 1
env:
  gate:
    reply_tokens: 1024  # it thinks first
eval:
  every: 4

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: combine,rl,opd

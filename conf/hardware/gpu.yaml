# @package _global_
defaults:
  - /hydra/types/hardware@hardware
  - override /engine: vllm
  - override /model: qwen3_1_7b

hardware:
  name: gpu
  device: cuda
  dtype: bfloat16
  micro_batch_tokens: 2048

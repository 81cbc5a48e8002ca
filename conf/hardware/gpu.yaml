# @package _global_
defaults:
  - /hydra/types/hardware@hardware
  - override /engine: auto
  - override /model: for_card  # qwen3_1_7b, or qwen3_0_6b on a small card

hardware:
  name: gpu
  device: cuda
  dtype: ${if_old_gpu:float32,bfloat16}
  micro_batch_tokens: 2048

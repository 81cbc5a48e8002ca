defaults:
  - /types/hardware@_here_
  - override /engine: vllm
  - override /model: qwen3_1_7b

name: gpu
device: cuda
dtype: bfloat16
micro_batch_tokens: 2048

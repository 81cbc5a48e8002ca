# @package _global_
# Half of this machine's GPUs learn, as FSDP2 ranks, and the others sample, as vLLM replicas.
defaults:
  - gpu
  - _self_
  - override /engine: vllm

hardware:
  name: multi_gpu
  learners: null

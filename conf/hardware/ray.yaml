# @package _global_
# Learner ranks, vLLM replicas and environment servers are placed on a Ray cluster.
defaults:
  - /hydra/types/hardware@hardware
  - override /engine: vllm
  - override /model: usual

hardware:
  name: ray
  cluster: local  # or auto, or the head's HOST:PORT
  learners: null
  device: ${if_gpu:cuda,cpu}  # by this machine, so set both where only the cluster has GPUs
  dtype: ${if_gpu:bfloat16,float32}
  micro_batch_tokens: ${if_gpu:2048,1024}

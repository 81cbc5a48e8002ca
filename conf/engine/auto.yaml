# vLLM where it fits the card beside the learner, and otherwise the embedded engine. Setting a key of vLLM's chooses it.
defaults:
  - vllm
  - _self_

name: auto

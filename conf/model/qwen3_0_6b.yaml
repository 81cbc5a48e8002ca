defaults:
  - /hydra/types/model@_here_

path: Qwen/Qwen3-0.6B
template_args:
  enable_thinking: false

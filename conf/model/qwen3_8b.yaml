defaults:
  - /hydra/types/model@_here_

path: Qwen/Qwen3-8B
template_args:
  enable_thinking: false

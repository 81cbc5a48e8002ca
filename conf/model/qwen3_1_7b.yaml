defaults:
  - /hydra/types/model@_here_

path: Qwen/Qwen3-1.7B
template_args:
  enable_thinking: false

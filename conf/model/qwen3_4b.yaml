defaults:
  - /hydra/types/model@_here_

path: Qwen/Qwen3-4B-Instruct-2507

defaults:
  - /hydra/types/model@_here_

path: HuggingFaceTB/SmolVLM-256M-Instruct

defaults:
  - /hydra/types/model@_here_

path: HuggingFaceTB/SmolLM2-360M-Instruct

defaults:
  - /hydra/types/model@_here_

path: HuggingFaceTB/SmolLM2-135M-Instruct

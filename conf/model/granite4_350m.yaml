defaults:
  - /hydra/types/model@_here_

path: ibm-granite/granite-4.0-350m

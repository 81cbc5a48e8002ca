defaults:
  - /hydra/types/hardware@_here_

name: cpu
device: cpu
dtype: float32

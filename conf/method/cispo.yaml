# MiniMax (2025), MiniMax-M1. arXiv:2506.13585.
defaults:
  - /hydra/types/method@_here_

name: cispo
opd_weight: 0.0
verdict_weight: 0.0
divide_by_deviation: true
sample_deviation: true
clipping: cispo
clip_low: 1.0  # no lower bound
clip_high: 4.0  # a ratio of at most 5, which TRL recommends

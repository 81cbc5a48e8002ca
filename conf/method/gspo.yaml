# Zheng et al. (2025), Group Sequence Policy Optimization. arXiv:2507.18071.
defaults:
  - /hydra/types/method@_here_

name: gspo
opd_weight: 0.0
verdict_weight: 0.0
divide_by_deviation: true
sample_deviation: true
average: episode
ratio: sequence
clip_low: 3e-4
clip_high: 4e-4

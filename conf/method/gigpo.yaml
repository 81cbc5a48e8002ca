# Feng et al. (2025), Group-in-Group Policy Optimization. arXiv:2505.10978.
defaults:
  - /hydra/types/method@_here_

name: gigpo
opd_weight: 0.0
verdict_weight: 0.0
credit: gigpo
discount: 0.95
divide_by_deviation: true
sample_deviation: true
clip_high: 0.2

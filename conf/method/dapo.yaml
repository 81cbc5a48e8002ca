# Yu et al. (2025), DAPO. arXiv:2503.14476.
defaults:
  - /hydra/types/method@_here_

name: dapo
opd_weight: 0.0
verdict_weight: 0.0
divide_by_deviation: true
sample_deviation: true
clip_low: 0.2
clip_high: 0.28
dynamic_sampling: 9
overlong_share: 0.2  # 4,096 of 20,480 tokens there

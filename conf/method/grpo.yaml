# Shao et al. (2024), DeepSeekMath. arXiv:2402.03300.
defaults:
  - /hydra/types/method@_here_

name: grpo
opd_weight: 0.0
verdict_weight: 0.0
divide_by_deviation: true
sample_deviation: true
average: episode
clip_high: 0.2
kl_weight: 0.04
kl_estimator: k3

# Liu et al. (2025), Understanding R1-Zero-Like Training. arXiv:2503.20783.
defaults:
  - /hydra/types/method@_here_

name: dr_grpo
opd_weight: 0.0
verdict_weight: 0.0
average: fixed
clip_high: 0.2

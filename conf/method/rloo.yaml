# Ahmadian et al. (2024), Back to Basics. arXiv:2402.14740. Without its KL in the reward.
defaults:
  - /hydra/types/method@_here_

name: rloo
opd_weight: 0.0
verdict_weight: 0.0
leave_one_out: true
average: episode
ratio: product
clip_high: 0.2  # as in TRL. With one update a batch, nothing is clipped

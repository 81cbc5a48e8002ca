# Schulman et al. (2017), arXiv:1707.06347, with the bi-level GAE of Wang et al. (2025), VAGEN. arXiv:2510.16907.
defaults:
  - /hydra/types/method@_here_

name: ppo
opd_weight: 0.0
verdict_weight: 0.0
credit: bi_level_gae  # or masked_gae, turn_wise_gae
discount: 0.95
clip_high: 0.2

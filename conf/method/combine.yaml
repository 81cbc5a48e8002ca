# Both signals, in one loss.
defaults:
  - /hydra/types/method@_here_

name: combine
rl_weight: 1.0
opd_weight: 1.0

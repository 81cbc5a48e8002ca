# Each turn's verdict, plus its episode's return against its group's (GRPO).
defaults:
  - /hydra/types/method@_here_

name: rl
rl_weight: 1.0
opd_weight: 0.0

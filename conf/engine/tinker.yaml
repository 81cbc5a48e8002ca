# Samples on the Tinker service. hardware=tinker chooses it.
defaults:
  - /hydra/types/tinker@_here_

_target_: claw.tinker.engine.TinkerEngine
name: tinker

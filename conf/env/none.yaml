# Nothing to evaluate on: method=sft env=none method.demonstrations=FILE. See docs/sft.md.
defaults:
  - /hydra/types/none@_here_

_target_: claw.sources.demonstrations.source.NoEnvSource
name: none

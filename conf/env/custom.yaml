# Your own class: env=custom env._target_=module.Class, with +env.KEY=VALUE for each of its options.
defaults:
  - /hydra/types/env@_here_

name: custom
max_turns: 8

defaults:
  - override /env: sokoban
  - override /engine: transformers
  - override /model: smollm2_135m

experiment:
  claim: Of three settings, each method does best on validation layouts with the one that sokoban_methods gives it.
  settings:
    pick: middle
    low: {lr: 1e-3, entropy_weight: 0.05}
    middle: {lr: 2e-3, entropy_weight: 0.3}
    high: {lr: 1.5e-3, entropy_weight: 0.6}

steps: 20
eval:
  every: 5
  split: validation
train:
  decay_steps: 70
  lr: ${experiment.settings.${experiment.settings.pick}.lr}
method:
  entropy_weight: ${experiment.settings.${experiment.settings.pick}.entropy_weight}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: rl,opd,combine
      experiment.settings.pick: low,middle,high

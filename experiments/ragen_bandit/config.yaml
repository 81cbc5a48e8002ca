defaults:
  - override /method: rl
  - override /env: bandit
  - override /engine: transformers
  - override /model: smollm2_135m

experiment:
  claim: GRPO learns to pull the risky, better arm at least 90% of the time.

method:
  entropy_weight: 0.001

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2

defaults:
  - override /method: combine
  - override /env: sokoban
  - override /engine: transformers
  - override /model: smollm2_135m

experiment:
  claim: For a half-trained policy, a search by a fitted reward model beats greedy play on held-out boards.
  then:
    - train-rm {run_dir} tree=3 tasks=64
    - eval {run_dir} beam=2 expand=4 reward=agentrm reward.model={run_dir}/reward-model

steps: 15
train:
  decay_steps: 70
eval:
  every: 5

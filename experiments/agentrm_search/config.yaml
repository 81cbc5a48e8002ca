defaults:
  - override /method: combine
  - override /env: sokoban
  - override /engine: transformers
  - override /model: smollm2_135m

experiment:
  claim: For a half-trained policy, the best of 8 tries by a fitted reward model beats a random pick on held-out boards.
  then:
    - train-rm {run_dir}
    - eval {run_dir} best_of=8 reward=agentrm reward.model={run_dir}/reward-model

steps: 15
eval:
  every: 5

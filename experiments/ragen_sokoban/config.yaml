defaults:
  - override /method: rl
  - override /env: sokoban
  - override /engine: transformers
  - override /model: smollm2_135m

experiment:
  claim: With RAGEN's rewards and its filter on groups, GRPO raises success on held-out layouts.

reward:
  verdicts: false
  hints: false
env:
  solved_reward: 10.0
  box_reward: 1.0
  move_reward: -0.1
  end_when_stuck: false
  max_turns: 5
steps: 60
train:
  decay_steps: 70
  tasks_per_step: 8
  episodes_per_task: 8
method:
  keep_groups_share: 0.25
  divide_by_deviation: true
  entropy_weight: 0.05

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: "0"

defaults:
  - override /method: rl
  - override /env: scripted_user
  - override /reward: relative
  - override /engine: transformers
  - override /model: smollm2_135m

experiment:
  claim: With no feedback, comparing four candidates makes replies to held-out prompts more outgoing, by measures that never judged them.

env:
  preference: outgoing
  candidates: 4
  traits: [The speaker is outgoing and enthusiastic., The speaker is reserved and matter-of-fact.]
reward:
  cut_off_factor: 1  # nearly every reply is cut off here
  remembered_replies: 25
steps: 24
sampling:
  temperature: 0.9
  max_tokens: 24
train:
  lr: 5e-4
  tasks_per_step: 4
method:
  divide_by_deviation: true
eval:
  episodes: 48
  every: 12

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2

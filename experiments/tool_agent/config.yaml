# Run it in the repository's root, after pip install openai-agents.
defaults:
  - override /method: opd
  - override /env: agent
  - override /engine: transformers
  - override /model: granite4_350m

experiment:
  claim: Within 30 minutes on two cores, an unchanged Agents SDK program gains 0.25 on held-out questions.

env:
  command: python experiments/tool_agent/agent.py
  tasks: experiments/tool_agent/tasks.csv
  parallel: 16
hardware:
  dtype: ${if_bf16:bfloat16,float32}
sampling:
  max_tokens: 64
steps: 6
eval:
  every: 1000  # only the first step and the last
train:
  optimizer: muon
  lr: 5e-4
  beta1: 0.5
  decay_steps: 7
  tasks_per_step: 5
  episodes_per_task: 1

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2

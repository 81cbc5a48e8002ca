# AgentJet's job, with LoRA and a scripted user for its traffic. This has not been run.
defaults:
  - override /method: rl
  - override /env: scripted_user
  - override /reward: relative
  - override /hardware: multi_gpu

experiment:
  claim: With AgentJet's settings on 8 GPUs, comparing four candidates makes Qwen2.5-7B more outgoing.

model:
  path: Qwen/Qwen2.5-7B-Instruct
  context_tokens: 20000  # prompts to 16,000 tokens, and a reply
env:
  preference: outgoing
  candidates: 4
  traits: [The speaker is outgoing and enthusiastic., The speaker is reserved and matter-of-fact.]
reward:
  remembered_replies: 25
steps: 50
sampling:
  max_tokens: 4000
train:
  lr: 1e-5
  tasks_per_step: 32
method:
  divide_by_deviation: true

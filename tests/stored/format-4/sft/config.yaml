method:
  name: sft
  rl_weight: 0.0
  opd_weight: 0.0
  sft_weight: 1.0
  demonstrations: null
  group_weight: 1.0
  verdict_weight: 1.0
  verdict_centring: 0.0
  credit: token
  discount: 0.9
  state_weight: 1.0
  token_discount: 1.0
  gae_lambda: 1.0
  critic_lr_factor: 1.0
  divide_by_deviation: false
  sample_deviation: false
  leave_one_out: false
  overlong_share: 0.0
  dynamic_sampling: 0
  keep_groups_share: 1.0
  average: token
  ratio: token
  clipping: ppo
  clip_low: 0.2
  clip_high: 0.28
  dual_clip: null
  importance_cap: null
  entropy_weight: 0.0
  kl_weight: 0.0
  kl_estimator: exact
  distillation: top_k
  top_k: 50
  max_pull_nats: 2.0
  hint_label: 'Hint: '
  teacher_path: null
  hinted_only: false
  advantages: claw.learn.advantages.assign_advantages
  loss: claw.learn.loss.token_losses
  options: {}
env:
  _target_: claw.envs.qa.QA
  name: qa
  max_turns: 1
  history_turns: null
  agent: null
  agent_args: {}
  max_prompt_tokens: null
  max_response_tokens: null
  max_seconds: null
  parallel: 256
  lockstep: true
  servers: 1
  url: null
  port: 0
  timeout_s: 60.0
  retries: 2
  isolate: false
  tasks: tasks.jsonl
  test_tasks: null
  split: null
  test_split: null
  question: question
  answer: answer
  prompt: null
  image: null
  encoding: null
  generator: {}
  check: auto
  hint: The answer is {answer}.
  system_prompt: 'Be brief. End with a line such as: Answer: 42'
  prefill: ''
  choices: []
  tools: []
  tool_timeout_s: 20.0
reward:
  _target_: claw.rewards.env.EnvScorer
  verdicts: true
  hints: true
hardware:
  name: cpu
  device: cpu
  dtype: float32
  threads: 1
  micro_batch_tokens: 1024
  memory_gb: null
  learners: 0
  shard_layers: null
  cluster: null
  url: null
  max_tokens: null
engine:
  _target_: claw.policy.embedded.EmbeddedEngine
  name: transformers
  max_parallel_replies: null
  cache_tokens: null
model:
  path: run/adapter
  context_tokens: 8192
  template_args: {}
  picture_side: 512
  tuning: lora
  quantization: none
  lora_rank: 16
  lora_alpha: 32
  lora_layers: []
seed: 0
steps: 1
run_dir: sft
first_stage: {}
sampling:
  temperature: 1.0
  max_tokens: 2
  ignore_eos: false
train:
  optimizer: adamw
  lr: 0.0005
  warmup_steps: 0
  decay_steps: null
  beta1: 0.9
  beta2: 0.99
  weight_decay: 0.0
  picture_noise: 0.0
  max_grad_norm: 1.0
  tasks_per_step: 2
  episodes_per_task: 4
  updates_per_batch: 1
  epochs: 1
  max_lag: 0
eval:
  every: 10
  episodes: 3
  episodes_per_task: 1
  temperature: 0.0
  split: test
  held_out_share: 0.2
  validation_share: 0.1
  split_by: identity
checkpoint:
  every: 10
  keep: 2
record:
  episodes: full
wandb:
  mode: disabled
  project: claw
  entity: null
  group: null
  name: null
  transcripts: null
experiment:
  name: null
  claim: null
  settings: {}
  then: []

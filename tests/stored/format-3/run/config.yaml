method:
  name: combine
  rl_weight: 1.0
  opd_weight: 1.0
  sft_weight: 0.0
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
  entropy_weight: 0.3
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
  _target_: claw.envs.sokoban.Sokoban
  name: sokoban
  max_turns: 6
  history_turns: 0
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
  size: 6
  boxes: 1
  inner_walls: 0
  min_moves: 1
  max_moves: 4
  view: relative
  hold_out: shown
  choices: true
  solved_reward: 1.0
  box_reward: 0.0
  move_reward: 0.0
  format_penalty: 0.1
  end_when_stuck: true
reward:
  _target_: claw.rewards.env.EnvScorer
  verdicts: true
  hints: true
hardware:
  name: cpu
  device: cpu
  dtype: float32
  threads: 1
  micro_batch_tokens: 640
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
  path: model
  context_tokens: 8192
  template_args: {}
  picture_side: 512
  tuning: lora
  lora_rank: 2
  lora_alpha: 32
  lora_layers: []
seed: 0
steps: 1
run_dir: run
first_stage: {}
sampling:
  temperature: 1.0
  max_tokens: 64
  ignore_eos: false
train:
  optimizer: muon
  lr: 0.002
  warmup_steps: 0
  decay_steps: 70
  beta1: 0.8
  beta2: 0.99
  weight_decay: 0.0
  max_grad_norm: 1.0
  tasks_per_step: 2
  episodes_per_task: 2
  updates_per_batch: 1
  epochs: 1
  max_lag: 0
eval:
  every: 10
  episodes: 2
  episodes_per_task: 1
  temperature: 0.0
  split: test
  held_out_share: 0.2
checkpoint:
  every: 10
  keep: 2
record:
  episodes: compact
wandb:
  mode: disabled
  project: claw
  entity: null
  group: null
  name: null
  transcripts: true
experiment:
  name: null
  claim: null
  settings: {}
  then: []

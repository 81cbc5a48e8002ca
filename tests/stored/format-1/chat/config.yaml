method:
  name: combine
  rl_weight: 1.0
  opd_weight: 1.0
  group_weight: 1.0
  verdict_weight: 1.0
  verdict_centring: 0.8
  credit: token
  discount: 0.9
  divide_by_deviation: false
  keep_groups_share: 1.0
  clip_low: 0.2
  clip_high: 0.28
  entropy_weight: 0.0
  kl_weight: 0.1
  distillation: top_k
  top_k: 50
  max_pull_nats: 2.0
  hint_label: '

    '
  teacher_path: null
  advantages: claw.learn.advantages.assign_advantages
  loss: claw.learn.loss.token_losses
  options: {}
env:
  _target_: claw.chat.source.Chat
  name: chat
  host: 127.0.0.1
  port: 0
  candidates: 1
  max_scoring_s: 120.0
  max_wait_s: 300.0
  idle_s: 86400.0
  limits:
    body_bytes: 8388608
    requests: 64
    requests_per_s: 2000
    keep_alive_s: 5.0
  rules:
    machine_text:
    - (?s)<<<BEGIN_OPENCLAW_INTERNAL_CONTEXT>>>.*?(<<<END_OPENCLAW_INTERNAL_CONTEXT>>>|\Z)
    - (?s)<system-reminder>.*?(</system-reminder>|\Z)
    - '\A\s*\[\w{3} \d{4}-\d\d-\d\d \d\d:\d\d[^\]\n]{0,20}\] '
    side_turns:
      heartbeat: \A(Read HEARTBEAT\.md|\[OpenClaw heartbeat poll\])|\b(reply|respond)(
        with)? HEARTBEAT_OK\b
      summary: (?i)\A<conversation>|\Asummari[sz]e (the|this|our) (conversation|chat)\b
      memory: \APre-compaction memory flush
      title: (?i)\A(### Task:\s+)?(generate|create|write|suggest)\b[^\n]{0,80}\b(title|slug|tags)\b[^\n]{0,60}\b(conversation|chat)\b
    unseen:
    - heartbeat
    - memory
    side_systems:
      summary: (?i)\AYou are an? [\w ]{0,30}summari[sz](er|ation)\b
  gate:
    prompts: []
    reply_tokens: 32
    max_drift_nats: 0.5
    max_degenerate_share: 0.25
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
  cluster: null
engine:
  _target_: claw.policy.embedded.EmbeddedEngine
  name: transformers
  max_parallel_replies: 64
  cache_tokens: 16384
model:
  path: model
  context_tokens: 8192
  template_args: {}
  tuning: lora
  lora_rank: 2
  lora_alpha: 32
  lora_layers: []
seed: 0
steps: null
run_dir: chat
sampling:
  temperature: 0.7
  max_tokens: 6
  ignore_eos: false
train:
  optimizer: adamw
  lr: 0.0003
  warmup_steps: 0
  decay_steps: null
  beta1: 0.9
  beta2: 0.99
  weight_decay: 0.0
  max_grad_norm: 1.0
  tasks_per_step: 2
  episodes_per_task: 1
  max_lag: 8
eval:
  every: 10
  episodes: 64
  episodes_per_task: 1
  temperature: 0.0
  split: test
  held_out_share: 0.2
checkpoint:
  every: 1
  keep: 5
wandb:
  mode: disabled
  project: claw
  entity: null
  group: null
  name: null
  transcripts: false
experiment:
  name: null
  claim: null
  settings: {}
  then: []

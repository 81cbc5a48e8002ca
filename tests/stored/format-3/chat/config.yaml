method:
  name: combine
  rl_weight: 1.0
  opd_weight: 1.0
  sft_weight: 0.0
  demonstrations: null
  group_weight: 1.0
  verdict_weight: 1.0
  verdict_centring: 0.8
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
  kl_weight: 0.1
  kl_estimator: exact
  distillation: top_k
  top_k: 50
  max_pull_nats: 2.0
  hint_label: '

    '
  teacher_path: null
  hinted_only: false
  advantages: claw.learn.advantages.assign_advantages
  loss: claw.learn.loss.token_losses
  options: {}
env:
  _target_: claw.sources.chat.source.ChatSource
  name: chat
  host: 127.0.0.1
  port: 0
  candidates: 1
  max_scoring_s: 120.0
  max_wait_s: 300.0
  idle_s: 86400.0
  lessons: true
  rehearsal:
    min_steps: 8
    max_steps: 12
    prompts_per_step: 8
    reply_tokens: 48
    max_drift_nats: 2.0
    gap_share: 0.1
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
      task: (?s)\A### Task:\s(?!Respond to the user query).*</chat_history>|\AYour
        task is to reflect the speaker's likely facial|\AYou have been provided with
        a set of responses from
      retrieval: \A### Task:\s+Respond to the user query using the provided context
    unseen:
    - heartbeat
    - memory
    answers:
    - retrieval
    side_systems:
      summary: (?i)\AYou are an? [\w ]{0,30}summari[sz](er|ation)\b
      task: '(?s)\AAvailable Tools: .*Your task is to choose and return the correct
        tool'
  gate:
    prompts: []
    reply_tokens: 32
    max_drift_nats: 0.5
    max_degenerate_share: 0.25
    max_off_point_share: 0.25
    facts:
    - - What is the capital of Hungary?
      - The capital of Hungary is
      - Budapest
      - Vienna
      - Warsaw
      - Prague
    - - Which country is Lagos in?
      - Lagos is in
      - Nigeria
      - Kenya
      - Brazil
      - Morocco
    - - Which river flows through Cairo?
      - Cairo lies on the
      - Nile
      - Congo
      - Jordan
      - Danube
    - - Who wrote Oliver Twist?
      - It was written by
      - Charles Dickens
      - Jane Austen
      - Mark Twain
      - Thomas Hardy
    - - Who composed the Moonlight Sonata?
      - It was composed by
      - Ludwig
      - Wolfgang
      - Johann
      - Franz
    - - What is the chemical symbol for sodium?
      - Its symbol is
      - Na
      - So
      - K
      - Mg
    - - Which organ makes insulin?
      - Insulin is made by the
      - pancreas
      - liver
      - spleen
      - kidney
    - - What is the main ingredient of hummus?
      - Hummus is made from
      - chickpeas
      - lentils
      - potatoes
      - rice
    - - What is the currency of India?
      - Its currency is the Indian
      - rupee
      - peso
      - dinar
      - franc
    - - What do silkworms eat?
      - They eat the leaves of the
      - mulberry
      - oak
      - willow
      - maple
    - - In which city is the Kremlin?
      - The Kremlin is in
      - Moscow
      - Berlin
      - Helsinki
      - Sofia
    - - What does a barometer measure?
      - It measures atmospheric
      - pressure
      - temperature
      - humidity
      - ozone
    max_lost_facts_share: 0.15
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
steps: null
run_dir: chat
first_stage: {}
sampling:
  temperature: 0.7
  max_tokens: 4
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
  updates_per_batch: 1
  epochs: 1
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
record:
  episodes: compact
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

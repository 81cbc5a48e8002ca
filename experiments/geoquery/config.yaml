# Run experiments/geoquery/prepare.py first, in the same folder.
defaults:
  - override /method: opd
  - override /env: sql
  - override /engine: transformers
  - override /model: granite4_350m

experiment:
  claim: Granite answers at least 0.60 of GeoQuery's test questions, and 0.25 more than untrained, as the mean of three seeds.

env:
  database: geoquery/geography.sqlite
  tasks: geoquery/train.csv
  test_tasks: geoquery/test.csv
  max_turns: 1
  prefill: SELECT
method:
  distillation: forward_kl
hardware:
  dtype: ${if_bf16:bfloat16,float32}
sampling:
  temperature: 0
  max_tokens: 64
steps: 60
eval:
  validation_share: 0  # nothing is chosen during the run, and dev.csv is for tuning
  every: 60
train:
  lr: 2.5e-4
  beta1: 0.8
  warmup_steps: 5
  decay_steps: 65
  tasks_per_step: 16
  episodes_per_task: 1

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2

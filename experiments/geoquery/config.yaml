defaults:
  - override /method: combine
  - override /env: sql
  - override /engine: transformers
  - override /model: granite4_350m

env:
  database: geoquery/geography.sqlite
  tasks: geoquery/train.csv
  test_tasks: geoquery/test.csv
  max_turns: 1
  prefill: SELECT
method:
  distillation: forward_kl
sampling:
  max_tokens: 64
steps: 60
train:
  tasks_per_step: 16
  episodes_per_task: 1

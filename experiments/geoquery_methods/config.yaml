# Run experiments/geoquery/prepare.py first, in the same folder. Each recipe trains for about ten minutes on one AVX2 core.
defaults:
  - override /env: sql
  - override /engine: transformers
  - override /model: granite4_350m

experiment:
  claim: With reference queries at hand and ten minutes to spend, SFT answers more of GeoQuery than rl or combine.

env:
  database: geoquery/geography.sqlite
  tasks: geoquery/train.csv
  test_tasks: geoquery/test.csv
  max_turns: 1
  prefill: SELECT
hardware:
  dtype: ${if_bf16:bfloat16,float32}
sampling:
  max_tokens: 64
eval:
  validation_share: 0  # nothing is chosen during the run, and dev.csv is for tuning
  every: 1000  # only the first step and the last
train:
  beta1: 0.8

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      +recipe: geoquery_sft,geoquery_rl,geoquery_combine,geoquery_sft_then_rl
      seed: 0,1,2

# Run experiments/geoquery/prepare.py first, in the same folder.
defaults:
  - override /method: sft
  - override /env: sql
  - override /engine: transformers
  - override /model: granite4_350m

experiment:
  claim: Within 40 minutes on two cores, SFT teaches Granite to answer 0.83 of GeoQuery's test questions.

env:
  database: geoquery/geography.sqlite
  tasks: geoquery/train_and_dev.csv
  test_tasks: geoquery/test.csv
  max_turns: 1
  prefill: SELECT
hardware:
  dtype: ${if_bf16:bfloat16,float32}
sampling:
  max_tokens: 128
steps: 144  # four passes
eval:
  validation_share: 0  # nothing is chosen during the run, and dev.csv is for tuning
  every: 1000  # only the first step and the last
train:
  optimizer: muon
  lr: 6e-4
  beta1: 0.8
  decay_steps: 150
  tasks_per_step: 16

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0

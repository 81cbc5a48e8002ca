# @package _global_
# Tool use. It needs a model that can write a tool call, which SmolLM2-135M hardly can.
defaults:
  - /hydra/types/env@env

env:
  _target_: claw.envs.sql.Sql
  name: sql
  max_turns: 5

  orders: 200
  error_penalty: 0.1

sampling:
  max_tokens: 128

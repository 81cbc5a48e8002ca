# @package _global_
# Questions about a database. For your own: env=sql env.database=FILE env.tasks=FILE. See docs/sql.md.
defaults:
  - /hydra/types/env@env

env:
  _target_: claw.envs.sql.Sql
  name: sql
  max_turns: 5

  database: null  # null is the built-in shop, with its own questions
  tasks: null
  test_tasks: null
  split: null
  test_split: null
  question: question  # the columns
  answer: answer  # or query, or sql
  prompt: null
  encoding: null
  tool: ${above:${.max_turns},1}  # with one turn, the reply is the query
  system_prompt: null
  hint: "Reply with exactly this: {answer}"
  prefill: ""
  query_timeout_s: 3.0
  error_penalty: 0.1
  orders: 200

sampling:
  max_tokens: 128

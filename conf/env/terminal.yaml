# @package _global_
# Shell tasks in a sandbox: env=terminal, with generated chores or env.tasks=FILE. See docs/terminal.md.
defaults:
  - /hydra/types/env@env

env:
  _target_: claw.envs.terminal.Terminal
  name: terminal
  max_turns: 6
  parallel: 32
  timeout_s: 300  # a reply may hold four commands

  tasks: null
  test_tasks: null
  split: null
  test_split: null
  question: instruction  # the columns
  answer: check
  prompt: null
  encoding: null
  system_prompt: Do the task with the bash tool. When it is done, say so, and call no tool.
  hint: "Call bash with this command: {solution}"
  max_steps: ${env.max_turns}
  limits:
    seconds: 10.0
    memory_mb: 512
    processes: 32
    disk_mb: 16
    output_bytes: 2000

sampling:
  max_tokens: 256

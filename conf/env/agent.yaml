# Your own program plays the episodes: env=agent env.command="python agent.py" env.tasks=FILE. See docs/agents.md.
defaults:
  - /hydra/types/agent@_here_

_target_: claw.sources.programs.source.ProgramSource
name: agent

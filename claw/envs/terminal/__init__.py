"""Tasks in a shell, inside a sandbox."""

from claw.envs.terminal.env import Terminal

__all__ = ["Terminal"]

"""Questions with reference answers, from a file or from reasoning-gym."""

from claw.envs.qa.env import QA

__all__ = ["QA"]

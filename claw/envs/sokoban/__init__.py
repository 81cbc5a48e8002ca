"""Sokoban: push every box onto a target."""

from claw.envs.sokoban.env import Sokoban

__all__ = ["Sokoban"]

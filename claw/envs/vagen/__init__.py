"""Sokoban and FrozenLake as VAGEN's and RAGEN's trainers play them: tagged replies, with several moves a turn."""

from claw.envs.vagen.games import VagenFrozenLake, VagenSokoban

__all__ = ["VagenFrozenLake", "VagenSokoban"]

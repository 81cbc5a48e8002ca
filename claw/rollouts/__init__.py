"""The policy plays environments: for the training loop, or for your own program."""

from claw.records import Failure
from claw.rollouts.agent import Agent
from claw.rollouts.library import RolloutEngine
from claw.rollouts.trajectory import Step, Tokens, Trajectory

__all__ = ["Agent", "Failure", "RolloutEngine", "Step", "Tokens", "Trajectory"]

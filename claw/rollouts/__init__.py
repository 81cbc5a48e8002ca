"""The policy plays environments for your own program, without training."""

from claw.records import Failure
from claw.rollouts.engine import RolloutEngine
from claw.rollouts.trajectory import Step, Tokens, Trajectory
from claw.sources.agent import Agent

__all__ = ["Agent", "Failure", "RolloutEngine", "Step", "Tokens", "Trajectory"]

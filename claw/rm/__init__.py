"""Reward models behind AgentRM's `/score_batch`: the client, the server, and fitting one."""

from claw.rm.backends import HttpBackend, ModelBackend
from claw.rm.client import Backend, RewardClient, ScoringError

__all__ = ["Backend", "HttpBackend", "ModelBackend", "RewardClient", "ScoringError"]

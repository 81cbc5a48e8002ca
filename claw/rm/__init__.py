"""Reward models behind AgentRM's `/score_batch`: the client, the server, and fitting one."""

from claw.rm.client import Backend, RewardClient, ScoringError
from claw.rm.http import HttpBackend
from claw.rm.local import ModelBackend

__all__ = ["Backend", "HttpBackend", "ModelBackend", "RewardClient", "ScoringError"]

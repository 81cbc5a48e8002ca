"""A language model as a judge: of what happened next (`verdicts`), or of replies against each other (`grades`)."""

from claw.rewards.judge.verdicts import Judge

__all__ = ["Judge"]

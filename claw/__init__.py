"""claw trains language-model agents from what happened next."""

from claw.errors import ClawError

__all__ = ["ClawError"]

"""A scorer annotates finished episodes."""

from collections.abc import Sequence
from typing import Protocol

from claw.records import Group


class Scorer(Protocol):
    def score(self, groups: Sequence[Group]) -> None:
        """Sets each episode's outcome, and its turns' verdicts and hints. What cannot be scored is failed."""

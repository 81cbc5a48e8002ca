"""A source of groups."""

from typing import Protocol

from claw.records import Group


class Source(Protocol):
    def collect(self, step: int) -> list[Group]:
        """The groups that `step` trains on."""

    def evaluate(self) -> list[Group]:
        """One episode for each evaluation task."""

"""A source of groups."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence

from claw.records import Group, Metrics


class Source(ABC):
    """The loop calls these in the order in which they stand. One that is made anew for each step needs only two."""

    def resume(self, step: int) -> int:
        """Goes back to the end of `step`. Gives the version that was served then."""
        return step

    def open(self, stop_requested: Callable[[], bool]) -> None:  # noqa: B027 (optional)
        """The policy is ready."""

    @abstractmethod
    def collect(self, step: int) -> list[Group] | None:
        """The scored groups that `step` trains on, or None if a stop was asked for while waiting for them."""

    def review(self, step: int, groups: Sequence[Group]) -> tuple[int, Metrics]:
        """The version to serve next: the one that `step` has just made, or an older one."""
        return step, {}

    @abstractmethod
    def evaluate(self, version: int) -> list[Group]:
        """One scored episode for each evaluation task."""

    def wanted_checkpoints(self) -> Collection[int]:
        """The versions that `review` may ask for."""
        return ()

    def settle(self, step: int) -> None:  # noqa: B027 (optional)
        """The step is on record, and its version is served."""

"""A source of groups."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence

from claw.records import Group, Metrics


class Source(ABC):
    """The loop calls these in order, down to `end_step`. One that is made anew for each step needs only two."""

    stop_requested: Callable[[], bool] = staticmethod(lambda: False)  # the loop puts its own here
    _failure: Exception | None = None

    def split_digest(self) -> str | None:
        """It changes if other tasks are held out, as after an edit to their file."""
        return None

    def resume(self, step: int) -> int:
        """Goes back to the end of `step`. Gives the version that was served then."""
        return step

    def open(self) -> None:  # noqa: B027 (optional)
        """The policy is ready."""

    @abstractmethod
    def collect(self, step: int) -> list[Group] | None:
        """The scored groups that `step` trains on, or None if a stop was asked for while waiting for them."""

    def choose_version(self, step: int, groups: Sequence[Group]) -> tuple[int, Metrics]:
        """The version to serve next: the one that `step` has just made, or an older one."""
        return step, {}

    @abstractmethod
    def evaluate(self, version: int) -> list[Group]:
        """One scored episode for each evaluation task."""

    def wanted_checkpoints(self) -> Collection[int]:
        """The versions that `choose_version` may ask for."""
        return ()

    def end_step(self, step: int) -> None:  # noqa: B027 (optional)
        """The step is on record, and its version is served."""

    def fail(self, error: Exception) -> None:
        """For a source's other threads. The loop ends the run with it."""
        self._failure = error

    def interrupted(self) -> bool:
        """For a source that waits."""
        if self._failure:
            raise self._failure
        return self.stop_requested()

"""The interface of a source, from which the loop gets its groups."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from claw.components import Components
from claw.records import Group, Metrics


class Source(ABC):
    """The loop calls these in order, down to `end_step`. A simple source needs only `collect` and `evaluate`."""

    def __init__(self, components: Components) -> None:
        self.components, self.config = components, components.config
        self._failure: Exception | None = None

    def split_digest(self) -> str | None:
        """A hash that changes if other tasks are held out, as after an edit to their file."""
        return None

    def resume(self, step: int) -> int:
        """Goes back to the end of `step`. Returns the version that was served then."""
        return step

    def open(self) -> None:  # noqa: B027 (optional)
        """Called when the policy is ready."""

    @abstractmethod
    def collect(self, step: int) -> list[Group] | None:
        """The scored groups that `step` trains on, or None if a stop was asked for while waiting for them."""

    def choose_version(self, step: int, groups: Sequence[Group]) -> tuple[int, Metrics]:
        """The version to serve next: the one that `step` has just made, or an older one."""
        return step, {}

    def evaluation_due(self, step: int) -> bool:
        return step == self.config.steps or step % self.config.eval.every == 0

    @abstractmethod
    def evaluate(self, version: int) -> list[Group]:
        """A scored group for each evaluation task."""

    def wanted_checkpoints(self) -> Collection[int]:
        """The versions that `choose_version` may ask for."""
        return ()

    def end_step(self, step: int) -> None:  # noqa: B027 (optional)
        """Called when the step is recorded, and its version is served."""

    def fail(self, error: Exception) -> None:
        """For a source's other threads. The loop ends the run with this error."""
        self._failure = error

    def interrupted(self) -> bool:
        """For a source that waits: whether it should stop waiting."""
        if self._failure:
            raise self._failure
        return self.components.stop_requested()

"""The interface of a source, from which the loop gets its groups."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from itertools import chain

from claw.components import Components
from claw.data.identity import names_in_prompts
from claw.errors import ClawError
from claw.learn.memory import Memory
from claw.messages import Message
from claw.records import Group, Metrics, episodes_of
from claw.sources.mixed_tasks import TaskSet

log = logging.getLogger(__name__)


class Source(ABC):
    """The loop calls these in order, down to `end_step`. A simple source needs only `collect` and `evaluate`."""

    tasks: TaskSet | None = None  # where claw chooses them
    memory: Memory | None = None  # of right episodes, in expert iteration

    def __init__(self, components: Components) -> None:
        self.components = components
        self.config = components.config
        self._failure: Exception | None = None

    def digests(self) -> dict[str, str]:
        """Hashes of what a resume must find unchanged, such as the held-out tasks after an edit to their file."""
        return {"split": self.tasks.digest()} if self.tasks else {}

    def leave_out(self, trained: Collection[str]) -> list[str]:
        """Takes the names of what the weights were trained on. Returns the identities of the tasks that it drops."""
        seen = self.tasks.leave_out(trained) if self.tasks else []
        if self.tasks and not self.tasks.evaluation:
            remedy = "Give tasks that they have not seen, or score training tasks with eval.split=train."
            raise ClawError(f"These weights were trained on every one of the held-out tasks. {remedy}")
        if seen:
            log.warning("Some tasks (%d) are not evaluated, since these weights were trained on them.", len(seen))
        return seen

    def steps_per_pass(self) -> float | None:
        """None where there is no end to the tasks."""
        count = self.tasks.training_count() if self.tasks else None
        return count and count / self.config.train.tasks_per_step

    def resume(self, step: int) -> int:
        """Goes back to the end of `step`. Returns the version that was served then."""
        return step

    def open(self) -> None:  # noqa: B027 (optional)
        """Called when the policy is ready."""

    @abstractmethod
    def collect(self, step: int) -> list[Group] | None:
        """The scored groups that `step` trains on, or None if a stop was asked for while waiting for them."""

    def withhold(self, groups: Sequence[Group]) -> None:
        """Skips every turn that shows a held-out task. All that is trained on passes through here."""
        for episode in episodes_of(groups):
            names = (name for turn in episode.turns for name in turn.shows)
            if not self.shows_held_out([turn.messages for turn in episode.turns], names, episode.env):
                continue
            for turn in episode.turns:
                if self.shows_held_out([turn.messages], turn.shows, episode.env):
                    turn.skipped = "held_out"

    def shows_held_out(self, prompts: Sequence[Sequence[Message]], names: Iterable[str], env: str = "") -> bool:
        return bool(self.tasks and self.tasks.holds_out(chain(names, names_in_prompts(prompts)), env))

    def rate_share(self, groups: Sequence[Group]) -> float:
        """How much of the learning rate this batch gets."""
        return 1.0

    def abandons_update(self) -> bool:
        """Asked between minibatches. Once it says so, `choose_version` must choose an older version."""
        return False

    def samples_from(self, step: int) -> bool:
        """Whether the engine needs the version that `step` has made."""
        return True

    def choose_version(self, step: int, groups: Sequence[Group]) -> tuple[int, Metrics]:
        """The version to serve next: the one that `step` has just made, or an older one."""
        return step, {}

    def evaluation_due(self, step: int) -> bool:
        return step == self.config.steps or step % self.config.eval.every == 0

    @abstractmethod
    def evaluate(self, version: int) -> list[Group]:
        """A scored group for each evaluation task."""

    def test_due(self, step: int) -> bool:
        """Asked when an evaluation is due. A test set that is watched all along would become a validation set."""
        return step in (0, self.config.steps) or not (self.tasks and self.tasks.test_is_sealed)

    def validate(self, version: int) -> list[Group]:
        """A scored group for each task that the best checkpoint is chosen on, if those are not the evaluation tasks."""
        return []

    def measure(self) -> Metrics:
        """What an evaluation measures of the present weights without playing, such as a loss."""
        return {}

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

"""An environment whose tasks are the rows of a file."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from claw.envs.base import Environment, Observation
from claw.taskfiles import Row, row_for, seeds_of_test_rows


@dataclass
class FileEnvironment(Environment):
    """A subclass says how a file is read, and how an episode starts from one of its rows."""

    tasks: str | None = MISSING  # None takes only tasks that are handed in
    question: str = "question"
    answer: str = "answer"
    encoding: str | None = None
    test_tasks: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self.rows = self.read(self.tasks) if self.tasks else ()
        self.test_rows = self.read(self.test_tasks) if self.test_tasks else ()

    @abstractmethod
    def read(self, file: str) -> Sequence[Row]:
        """The file's checked rows. A server makes hundreds of environments, so this must be cached."""

    @abstractmethod
    def start(self, task: dict[str, Any]) -> Observation: ...

    @abstractmethod
    def reference_reply(self) -> str | None:
        """The present task's reference, written as a reply. None where it has none."""

    def reset(self, seed: int) -> Observation:
        if not self.rows:
            raise ValueError("it has no tasks. Set env.tasks to a file.")
        return self.start(row_for(seed, self.rows, self.test_rows).values)

    def test_seeds(self) -> Sequence[int]:
        return seeds_of_test_rows(self.test_rows)

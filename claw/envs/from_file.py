"""An environment whose tasks are the rows of a file."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from claw.envs.base import Environment, Observation
from claw.envs.taskfiles import Row, cache, row_for, seeds_of_test_rows
from claw.envs.taskfiles.columns import listed
from claw.envs.taskfiles.questions import ANSWER, QUESTION, Questions
from claw.envs.taskfiles.reading import read_rows
from claw.envs.taskfiles.splits import Split, splits_of
from claw.envs.taskfiles.values import folded
from claw.records import readable_text


@dataclass
class FileEnvironment(Environment):
    """A subclass says which columns hold references, which rows it refuses, and how an episode goes on from `pose`."""

    tasks: str | None = MISSING  # None takes only tasks that are handed in
    question: str = QUESTION
    answer: str | None = ANSWER  # None uses no answers, even if the file has them
    encoding: str | None = None
    test_tasks: str | None = field(default=None, kw_only=True)
    split: str | None = field(default=None, kw_only=True)
    test_split: str | None = field(default=None, kw_only=True)  # of test_tasks, or else of tasks
    prompt: str | None = field(default=None, kw_only=True)  # such as "{passage}\n{question}"

    def __post_init__(self) -> None:
        self._questions = Questions(self.question, self.answer, self.references(), self.prompt)
        if not self._questions.shown:
            raise ValueError("prompt names no column, so all tasks would be alike. Put one in braces: {question}.")
        split, test_split = splits_of(self.split, self.test_split)
        test_file = self.test_tasks or (self.test_split and self.tasks)
        self.rows, self._systems_differ = self._read(self.tasks, split) if self.tasks else ((), True)
        self.test_rows = self._read(test_file, test_split, warn=False)[0] if test_file else ()

    def references(self) -> tuple[str, ...]:
        """The columns that may hold a task's reference. Every row has each under this name, as None if it is blank.

        A row with none of them is refused, unless the file has no such column.
        """
        return (self.answer,) if self.answer else ()

    def check_row(self, row: Row) -> None:
        """Raises a ClawError that names `row.place`. It is called once a row, however many environments are made.

        A row with no reference comes here too, and is refused afterwards.
        """

    @abstractmethod
    def start(self, task: dict[str, Any]) -> Observation: ...

    @abstractmethod
    def reference_reply(self) -> str | None:
        """The present task's reference, written as a reply. None where it has none."""

    def pose(self, task: dict[str, Any], **more: Any) -> Observation:
        """The task's first observation, with `more` of its fields. Its `row` has the `references`."""
        messages, row = self._questions.read(Row("The task", task))
        # A question that is there twice, in other case or spacing, must fall on one side of the split.
        telling = [message for message in messages if self._systems_differ or message["role"] != "system"]
        key = folded(" ".join(map(readable_text, telling)))
        *history, last = messages
        return Observation(last["content"], role=last["role"], history=history or (), key=key, row=row, **more)

    def reset(self, seed: int) -> Observation:
        if not self.rows:
            raise ValueError("it has no tasks. Set env.tasks to a file.")
        return self.start(row_for(seed, self.rows, self.test_rows).values)

    def test_seeds(self) -> Sequence[int]:
        return seeds_of_test_rows(self.test_rows)

    def why_no_rewards(self) -> str | None:
        references = self.references()
        for place, values in (*self.rows[:1], *self.test_rows[:1]):
            if all(values[name] is None for name in references):
                others = listed({name: value for name, value in values.items() if name not in references})
                return f"{place} has no '{self.answer or ANSWER}', only {others}. Name that column with env.answer"
        return None

    def _read(self, file: str, split: Split, warn: bool = True) -> tuple[Sequence[Row], bool]:
        """The checked rows, and whether a system message is part of their questions or the same for all."""

        def read() -> tuple[Sequence[Row], bool]:
            found = read_rows(file, self._questions.columns(), self.encoding, split)
            rows, systems_differ = self._questions.check(found, self.check_row)
            if warn:
                self._questions.warn_of_unused(file, rows)
            return rows, systems_differ

        return cache.once(file, (type(self), repr(self), split), read)

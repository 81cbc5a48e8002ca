"""An environment whose tasks are the rows of a file."""

import math
import time
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, starmap
from typing import Any, ClassVar, NamedTuple

from omegaconf import MISSING

from claw.data.identity import Listing
from claw.data.taskfiles import Row, cache, row_for, seeds_of_test_rows
from claw.data.taskfiles.columns import name_list
from claw.data.taskfiles.images import PictureFiles, picture_mark, read_picture
from claw.data.taskfiles.questions import ANSWER, QUESTION, QuestionColumns
from claw.data.taskfiles.reading import read_rows
from claw.data.taskfiles.splits import SplitChoice, splits_of
from claw.data.taskfiles.values import normalize_text
from claw.envs.base import Environment, Observation
from claw.envs.row_tasks import RowLister, system_is_task, task_columns
from claw.messages import Message
from claw.pictures import PLACEHOLDER
from claw.records import readable_text

MAX_REFERENCES = 2000  # that `claw check` tries
REFERENCES_S = 20.0  # and for how long


class TaskFile(NamedTuple):
    rows: Sequence[Row] = ()  # as `QuestionColumns.check` returns them
    systems_differ: bool = True  # whether their system messages differ from each other
    picture_paths: Collection[str] = ()


@dataclass
class FileEnvironment(Environment):
    """Base class for environments that read a task file. A subclass checks rows and implements `start` and `step`."""

    tasks: str | None = MISSING  # the task file, data set folder or hub name; null if the caller supplies the tasks
    question: str = QUESTION  # the column that holds the question
    answer: str | None = ANSWER  # the column that holds the reference answer; null ignores the file's answers
    encoding: str | None = None  # the file's text encoding, such as cp1251; null detects it
    test_tasks: str | None = field(default=None, kw_only=True)  # a separate file of test tasks, never trained on
    split: str | None = field(default=None, kw_only=True)  # the split or sheet to train on, if there are several
    test_split: str | None = field(default=None, kw_only=True)  # the split of test_tasks (or else tasks) to test on
    prompt: str | None = field(default=None, kw_only=True)  # a template of columns, such as "{passage}\n{question}"
    image: str | None = field(default=None, kw_only=True)  # the column that holds a task's picture, or a list of them

    own_columns: ClassVar[tuple[str, ...]] = ()  # further columns that it reads, and does not show

    def __post_init__(self) -> None:
        self.read_files(self.tasks)

    def read_files(self, tasks: str | None) -> None:
        """Sets `rows` and `test_rows`. An environment that generates its tasks has none."""
        self._questions = QuestionColumns(self.question, self.answer, self.references(), self.prompt)
        if not self._questions.shown:
            raise ValueError("prompt names no column, so all tasks would be alike. Put one in braces: {question}.")
        split, test_split = splits_of(self.split, self.test_split)
        test_file = self.test_tasks or (self.test_split and tasks)
        self._training = self._read(tasks, split) if tasks else TaskFile()
        self._test = self._read(test_file, test_split, warn=False) if test_file else TaskFile()
        self.rows = self._training.rows
        self.test_rows = self._test.rows

    def references(self) -> tuple[str, ...]:
        """Returns the columns that may hold a task's reference answer. In each row, a blank one is None.

        A row with none of them filled in is refused, unless the file has no such column at all.
        """
        return (self.answer,) if self.answer else ()

    def check_row(self, row: Row) -> None:
        """Raises a ClawError that names `row.place` if the row is invalid.

        It is called once per row, even for a row that is then refused for having no reference.
        """

    def why_left_out(self, row: Row) -> str | None:
        """Returns why a valid row is no task, such as "has a query with no rows". Such rows are counted, by reason.

        It is called once per row when the tasks are listed, and never in the environment's server.
        """
        return self._questions.why_left_out(row, self._judged)

    @abstractmethod
    def start(self, task: dict[str, Any]) -> Observation: ...

    @abstractmethod
    def reference_reply(self) -> str | None:
        """Returns the current task's reference answer written as a reply, or None if it has none."""

    def try_references(self) -> Iterator[tuple[Row, str | None]]:
        """For `claw check`. Yields each row tried, and why its reference fails. A large file is sampled evenly."""
        rows = [*self.rows, *self.test_rows]
        stride = math.ceil(len(rows) / MAX_REFERENCES) or 1
        deadline = time.monotonic() + REFERENCES_S
        for row in rows[::stride]:
            if time.monotonic() > deadline:
                return
            if self.why_left_out(row):
                continue
            self.start(row.values)
            reply = self.reference_reply()
            if reply is not None:
                yield row, self._why_wrong(reply)

    def first_observation(self, task: dict[str, Any], **more: Any) -> Observation:
        """Builds the task's first observation. `more` sets further fields. Its `row` includes the `references`."""
        messages, row = self._questions.read(Row("The task", task))
        pictures = [read_picture(*source) for source in self._pictures(Row("The task", task))]
        if pictures:
            more["images"] = {PLACEHOLDER: [picture.data for picture in pictures]}
        key = self._key(messages, [picture.mark for picture in pictures])
        *history, last = messages
        return Observation(last["content"], role=last["role"], history=history or (), key=key, row=row, **more)

    def reset(self, seed: int) -> Observation:
        if not self.rows:
            raise ValueError("it has no tasks. Set env.tasks to a file.")
        return self.start(row_for(seed, self.rows, self.test_rows).values)

    def test_seeds(self) -> Sequence[int]:
        return seeds_of_test_rows(self.test_rows)

    def list_tasks(self) -> Listing:
        questions = self._questions
        with_system = self._training.systems_differ and system_is_task(questions, self.rows)
        columns = task_columns(questions, self.rows)
        lister = RowLister(questions, self._key, self._marks, self.why_left_out, with_system, columns)
        test = zip(self.test_seeds(), self.test_rows, strict=True)
        return Listing(list(starmap(lister.task, enumerate(self.rows))), list(starmap(lister.task, test)))

    def why_no_rewards(self) -> str | None:
        references = self.references()
        for place, values in (*self.rows[:1], *self.test_rows[:1]):
            if self._questions.reference_in(values) is None:
                others = name_list({name: value for name, value in values.items() if name not in references})
                return f"{place} has no '{self.answer or ANSWER}', only {others}. Name that column with env.answer"
        return None

    @cached_property
    def _judged(self) -> bool:
        return self._questions.are_judged(chain(self.rows, self.test_rows))

    def _why_wrong(self, reference: str) -> str | None:
        subject = f"has the reference {reference[:80]!r}, which"
        try:
            step = self.step(reference)
            if not step.done:  # the reference was a tool call
                step = self.step("Done.")
        except Exception as error:  # the check may be the user's code
            return f"{subject} raises {type(error).__name__}: {error}"
        return None if step.success else f"{subject} gets {step.reward:g}"

    def _key(self, messages: list[Message], marks: Sequence[str]) -> str:
        """What the model is shown of a task, without letter case, spacing, or a system message that all share."""
        distinctive = [message for message in messages if self._training.systems_differ or message["role"] != "system"]
        return " ".join([normalize_text(" ".join(map(readable_text, distinctive))), *marks])

    def _marks(self, row: Row) -> list[str]:
        return [picture_mark(*source) for source in self._pictures(row)]

    def _pictures(self, row: Row) -> list[tuple[str, bool]]:
        """Each picture's source, and whether it is a path that a task file names."""
        sources = self._questions.pictures(row, self.image)
        return [(one, one in self._training.picture_paths or one in self._test.picture_paths) for one in sources]

    def _read(self, file: str, split: SplitChoice, warn: bool = True) -> TaskFile:
        column = self.image or "images"
        files = PictureFiles(file, column)

        def resolved(row: Row) -> Row:
            if self._questions.image_parts(row):
                return files.resolve(Row(row.place, row.values | {column: self._questions.pictures(row, self.image)}))
            return files.resolve(row) if self.image else row

        def read() -> TaskFile:
            found = read_rows(file, self._questions.columns(), self.encoding, split)
            rows, systems_differ = self._questions.check(map(resolved, found), self.check_row)
            if self.image:
                files.require_column(rows[0])
            if warn:
                self._questions.warn_of_unused(file, rows, self.image, self.own_columns)
            return TaskFile(rows, systems_differ, files.paths)

        return cache.once(file, (type(self), repr(self), split), read)

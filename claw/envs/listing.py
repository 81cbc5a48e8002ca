"""Lists a file's rows as tasks, without starting any."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from claw.data.identity import Task, identity_of, identity_of_conversation, name_of_row, names_in
from claw.envs.base import PLACEHOLDER, with_pictures
from claw.envs.taskfiles import Row
from claw.envs.taskfiles.questions import QuestionColumns
from claw.errors import ClawError
from claw.messages import Message
from claw.records import Failure


@dataclass(frozen=True)
class RowLister:
    questions: QuestionColumns
    key: Callable[[list[Message], Sequence[str]], str]  # of a first observation, from its messages and pictures
    marks: Callable[[Row], Sequence[str]]  # of a row's pictures
    why_left_out: Callable[[Row], str | None]
    system_is_task: bool

    def task(self, seed: int, row: Row) -> Task | Failure:
        try:
            marks = self.marks(row)
        except ClawError as error:
            return Failure("bad_picture", str(error))
        forms = {questions: questions.read(row)[0] for questions in self._readings}
        content = self.key(forms[self.questions], marks)
        forms = {questions: with_pictures(messages, PLACEHOLDER, marks) for questions, messages in forms.items()}
        identity = identity_of_conversation(forms[self._bare], self.system_is_task)
        names = {identity, identity_of(content), name_of_row(row.values)}
        names.update(name for messages in forms.values() for name in names_in(messages))
        return Task(seed, identity, content, tuple(sorted(names)), left_out=self.why_left_out(row))

    @cached_property
    def _bare(self) -> QuestionColumns:
        """Shows the same columns, with none of the prompt's own words."""
        shown = self.questions.shown
        if shown == [self.questions.question]:
            return replace(self.questions, prompt=None)
        return replace(self.questions, prompt=" ".join(f"{{{name}}}" for name in sorted(shown)))

    @cached_property
    def _readings(self) -> set[QuestionColumns]:
        """The task as it is shown, the bare task, and its question alone."""
        readings = {self.questions, self._bare}
        if self.questions.question in self.questions.shown:
            readings.add(replace(self.questions, prompt=None))
        return readings

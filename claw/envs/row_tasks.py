"""Lists a file's rows as tasks, without starting any."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from claw.data.identity import FEW, Task, identity_of, identity_of_conversation, name_of_row, name_of_text, names_in
from claw.data.taskfiles import Row
from claw.data.taskfiles.columns import has
from claw.data.taskfiles.questions import PROMPT, QUESTION, QuestionColumns
from claw.envs.base import with_pictures
from claw.errors import ClawError
from claw.messages import Message
from claw.pictures import PLACEHOLDER
from claw.records import Failure


@dataclass(frozen=True)
class RowLister:
    questions: QuestionColumns
    key: Callable[[list[Message], Sequence[str]], str]  # of a first observation, from its messages and pictures
    marks: Callable[[Row], Sequence[str]]  # of a row's pictures
    why_left_out: Callable[[Row], str | None]
    system_is_task: bool
    columns: tuple[str, ...]  # those of the shown ones that tell the tasks apart

    def task(self, seed: int, row: Row) -> Task | Failure:
        try:
            marks = self.marks(row)
        except ClawError as error:
            return Failure("bad_picture", str(error))
        bare, readings = self._readings(row)
        forms = {questions: questions.read(row)[0] for questions in readings}
        content = self.key(forms[self.questions], marks)
        forms = {questions: with_pictures(messages, PLACEHOLDER, marks) for questions, messages in forms.items()}
        identity = identity_of_conversation(forms[bare], self.system_is_task)
        request = identity_of_conversation(forms[bare][-1:])
        names = {identity, identity_of(content), name_of_row(row.values)}
        names.update(name for messages in forms.values() for name in names_in(messages))
        why = self.why_left_out(row)
        return Task(
            seed, identity, content, tuple(sorted(names)), left_out=why, request=request, place=row.place if why else ""
        )

    def _readings(self, row: Row) -> tuple[QuestionColumns, set[QuestionColumns]]:
        """Returns the bare task, and all its forms: also as it is shown, and its question alone."""
        given = self.questions
        has_own_prompt = has(row.values, PROMPT) and has(row.values, QUESTION) and given.question == QUESTION
        if given.prompt is None and not has_own_prompt:
            return given, {given}
        bare = _showing(given, self.columns)
        alone = _showing(given, (given.question,)) if given.question in given.shown else bare
        return bare, {given, bare, alone}


def system_is_task(questions: QuestionColumns, rows: Sequence[Row]) -> bool:
    """A system message is a prompt round the task, unless the rows differ more in it than in their questions."""
    systems, asked = set[str](), set[str]()
    for row in rows:
        messages, _ = questions.read(row)
        systems.add(name_of_text(" ".join(one["content"] for one in messages if one["role"] == "system")))
        asked.add(identity_of_conversation(messages))
    return len(systems) > len(asked)


def task_columns(questions: QuestionColumns, rows: Sequence[Row]) -> tuple[str, ...]:
    """The question's column, or all that are shown if there is none or it holds only a few instructions."""
    shown, asked = tuple(sorted(questions.shown)), set[str]()
    if len(shown) > 1 and questions.question in shown:
        for row in rows:
            asked.add(repr(questions.cell(row.values, questions.question)))
            if len(asked) == FEW:
                return (questions.question,)
    return shown


@lru_cache(maxsize=32)
def _showing(questions: QuestionColumns, columns: tuple[str, ...]) -> QuestionColumns:
    """These columns, with none of a prompt's own words."""
    return replace(questions, prompt=" ".join(f"{{{name}}}" for name in columns))

"""Rows as questions: what the model is shown, and what its reply is held against."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from claw.envs.taskfiles import prompts
from claw.envs.taskfiles.columns import ABSENT, Columns, find, has, lacking, listed, plain_name, unfilled
from claw.envs.taskfiles.messages import as_messages, is_conversation
from claw.envs.taskfiles.rows import PackedRows, Row
from claw.envs.taskfiles.values import is_blank
from claw.errors import ClawError
from claw.records import Message

log = logging.getLogger(__name__)

QUESTION, ANSWER = "question", "answer"  # the defaults, which a file need not have
CONVERSATIONS = ("messages", "conversations", "conversation", "prompt")
SURVEYED = 1000  # rows, for the columns that are left out
LETTER, ID = re.compile(r"[^\W\d_]"), re.compile(r"(.* )?(id|uid|uuid|idx|index)")


@dataclass(frozen=True)
class Questions:
    """Which columns of a file hold what."""

    question: str
    answer: str | None
    references: tuple[str, ...]  # `answer` among them. A row needs one, unless the file has none
    prompt: str | None

    @cached_property
    def shown(self) -> list[str]:
        return [self.question] if self.prompt is None else prompts.columns_in(self.prompt)

    def columns(self) -> Columns:
        shapes = [self.shown]
        if self.question == QUESTION and QUESTION in self.shown:
            shapes += [[name if one == QUESTION else one for one in self.shown] for name in CONVERSATIONS]
        headers = [[*shape, reference] for shape in shapes for reference in self.references]
        return Columns(headers + shapes, self.shown, self.references)

    def read(self, row: Row) -> tuple[list[Message], dict[str, Any]]:
        """The messages to show, and the row with its references under their settings' names too, None if blank."""
        place, values = row
        named = {name: self._find(values, name) for name in self.shown}
        if missing := [name for name, value in named.items() if value is ABSENT]:
            raise lacking(place, missing[0], values)
        if is_blank(asked := named.get(self.question, "-")):
            raise unfilled(place, self.question)
        messages = as_messages(asked, place)
        reply = messages.pop()["content"] if messages[-1]["role"] == "assistant" else None
        if not messages or messages[-1]["role"] not in ("user", "tool") or not messages[-1]["content"]:
            raise ClawError(f"{place} has no user's message to reply to. End with one, or with the reply to it.")
        if self.prompt is not None:
            if all(map(is_blank, named.values())):
                raise unfilled(place, self.shown[0])
            messages[-1]["content"] = prompts.fill(self.prompt, named | {self.question: messages[-1]["content"]})
        added = {self.question: asked} if self.question in named and not is_conversation(asked) else {}
        for name in self.references:
            found = find(values, name)
            added[name] = _reference(reply if found is ABSENT and name == self.answer == ANSWER else found, place)
        return messages, values | added

    def check(self, rows: Iterable[Row], check_row: Callable[[Row], None]) -> tuple[Sequence[Row], bool]:
        """The rows as `read` gives them, and whether their system messages differ."""
        checked, present, systems = PackedRows(), set[str](), set[int]()
        unanswered, answered = None, False
        for row in rows:
            messages, values = self.read(row)
            systems.update(hash(message["content"]) for message in messages if message["role"] == "system")
            present.update(
                name for name in self.references if name not in present and find(row.values, name) is not ABSENT
            )
            if any(values[name] is not None for name in self.references):
                answered = True
            else:
                unanswered = unanswered or row
            check_row(row := Row(row.place, values))
            checked.append(row)
        if self.answer and self.answer not in (ANSWER, *present):
            place, values = unanswered or checked[0]
            raise lacking(place, self.answer, values)
        if unanswered and (answered or present):
            names = " or ".join(name for name in self.references if name in present)
            raise unfilled(unanswered.place, names or "reference reply")
        return checked, len(systems) > 1

    def warn_of_unused(self, file: str, rows: Sequence[Row]) -> None:
        """A passage or options that the model never sees make its questions unanswerable."""
        if self.prompt is not None:
            return
        used = [self.question, *self.references]
        seen: dict[str, list[Any]] = {}
        for _, values in rows[:SURVEYED]:
            asked = self._find(values, self.question)
            for name, value in values.items():
                if value is not asked and not any(has([name], column) for column in used):
                    seen.setdefault(name, []).append(value)
        if left_out := [name for name, some in seen.items() if not ID.fullmatch(plain_name(name)) and _is_text(some)]:
            example = f"{{{left_out[0]}}}\\n{{{self.question}}}"
            remedy = (
                f"To show them, set env.prompt='{example}'. With env.prompt='{{{self.question}}}' this is not said."
            )
            log.warning("The model is not shown these columns of %s: %s. %s", file, listed(left_out), remedy)

    def _find(self, values: dict[str, Any], name: str) -> Any:
        found = find(values, name)
        if found is ABSENT and name == self.question == QUESTION:
            return next(filter(is_conversation, (find(values, other) for other in CONVERSATIONS)), ABSENT)
        return found


def _reference(value: Any, place: str) -> Any:
    is_silent = is_conversation(value) and not as_messages(value, place)[-1]["content"]
    return None if value is ABSENT or is_blank(value) or is_silent else value


def _is_text(values: Sequence[Any]) -> bool:
    """Words or options. One word that every row has is a label, such as the data's source."""
    inner = [one for value in values for one in (value.values() if isinstance(value, dict) else [value])]
    texts = [value for value in values if isinstance(value, str) and LETTER.search(value)]
    is_label = len(texts) == len(values) > 1 and len(set(texts)) == 1 and " " not in texts[0]
    return any(one and isinstance(one, list) for one in inner) or (bool(texts) and not is_label)

"""Turns rows into questions: the messages that the model is shown, and the reference for its reply."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from claw.envs.taskfiles.columns import ABSENT, Columns, blank_error, find, has, name_list, no_column_error, plain_name
from claw.envs.taskfiles.messages import as_messages, is_conversation
from claw.envs.taskfiles.rows import PackedRows, Row
from claw.envs.taskfiles.values import as_text, is_blank
from claw.errors import ClawError
from claw.records import Message

log = logging.getLogger(__name__)

QUESTION, ANSWER = "question", "answer"  # the defaults, which a file need not have
CONVERSATIONS = ("messages", "conversations", "conversation", "prompt")
IMAGES = "image", "images", "picture", "pictures"
SAMPLED_ROWS = 1000  # rows that are checked for columns that the model is not shown
LETTER, ID = re.compile(r"[^\W\d_]"), re.compile(r"(.* )?(id|uid|uuid|idx|index)")
PIECE = re.compile(r"\{(?P<literal>\{[^{}]*\})\}|\{(?P<column>\w[\w .-]*)\}|(?P<escape>\\\\n|\\n)")


@dataclass(frozen=True)
class QuestionColumns:
    """Says which columns hold the question and the references, and reads rows accordingly."""

    question: str
    answer: str | None
    references: tuple[str, ...]  # includes `answer`. Each row needs one, unless the file has none
    prompt: str | None

    @cached_property
    def shown(self) -> list[str]:
        if self.prompt is None:
            return [self.question]
        return list(dict.fromkeys(found["column"] for found in PIECE.finditer(self.prompt) if found["column"]))

    def columns(self) -> Columns:
        shapes = [self.shown]
        if self.question == QUESTION and QUESTION in self.shown:
            shapes += [[name if one == QUESTION else one for one in self.shown] for name in CONVERSATIONS]
        headers = [[*shape, reference] for shape in shapes for reference in self.references]
        return Columns(headers + shapes, self.shown, self.references)

    def read(self, row: Row) -> tuple[list[Message], dict[str, Any]]:
        """Returns the messages to show, and the row with each reference added under its configured name."""
        place, values = row
        named = {name: self._find(values, name) for name in self.shown}
        if missing := [name for name, value in named.items() if value is ABSENT]:
            raise no_column_error(place, missing[0], values)
        if is_blank(asked := named.get(self.question, "-")):
            raise blank_error(place, self.question)
        messages = as_messages(asked, place)
        reply = messages.pop()["content"] if messages[-1]["role"] == "assistant" else None
        if not messages or messages[-1]["role"] not in ("user", "tool") or not messages[-1]["content"]:
            raise ClawError(f"{place} has no user's message to reply to. End with one, or with the reply to it.")
        if self.prompt is not None:
            if all(map(is_blank, named.values())):
                raise blank_error(place, self.shown[0])
            messages[-1]["content"] = _fill_prompt(self.prompt, named | {self.question: messages[-1]["content"]})
        added = {self.question: asked} if self.question in named and not is_conversation(asked) else {}
        for name in self.references:
            found = find(values, name)
            added[name] = _reference(reply if found is ABSENT and name == self.answer == ANSWER else found, place)
        return messages, values | added

    def check(self, rows: Iterable[Row], check_row: Callable[[Row], None]) -> tuple[Sequence[Row], bool]:
        """Validates every row. Returns the rows from `read`, and whether their system messages differ."""
        checked, present, systems = PackedRows(), set[str](), set[int]()
        unanswered, answered = None, False
        for row in rows:
            messages, values = self.read(row)
            systems.update(hash(message["content"]) for message in messages if message["role"] == "system")
            unseen = (name for name in self.references if name not in present)
            present.update(name for name in unseen if find(row.values, name) is not ABSENT)
            if any(values[name] is not None for name in self.references):
                answered = True
            else:
                unanswered = unanswered or row
            check_row(row := Row(row.place, values))
            checked.append(row)
        if self.answer and self.answer not in (ANSWER, *present):
            place, values = unanswered or checked[0]
            raise no_column_error(place, self.answer, values)
        if unanswered and (answered or present):
            names = " or ".join(name for name in self.references if name in present)
            raise blank_error(unanswered.place, names or "reference reply")
        return checked, len(systems) > 1

    def warn_of_unused(
        self, file: str, rows: Sequence[Row], image: str | None = None, known: Sequence[str] = ()
    ) -> None:
        """Warns about columns that the model is not shown, since a missing passage makes a task unanswerable."""
        image_columns = [image] if image else [name for name in IMAGES if has(rows[0].values, name)]
        if image_columns and not image:
            log.warning(
                "The model is not shown the pictures of %s. To show them, set env.image=%s.", file, image_columns[0]
            )
        if self.prompt is not None:
            return
        used = [self.question, *self.references, *image_columns, *known]

        def unused(values: dict[str, Any]) -> dict[str, Any]:
            asked = self._find(values, self.question)
            others = (name for name in values if not any(has([name], column) for column in used))
            return {name: values[name] for name in others if values[name] is not asked}

        if left_out := text_columns([unused(values) for _, values in rows[:SAMPLED_ROWS]]):
            question = f"{{{self.question}}}"
            remedy = f"To show them, set env.prompt='{{{left_out[0]}}}\\n{question}'."
            remedy += f" To silence this, set env.prompt='{question}'."
            log.warning("The model is not shown these columns of %s: %s. %s", file, name_list(left_out), remedy)

    def _find(self, values: dict[str, Any], name: str) -> Any:
        found = find(values, name)
        if found is ABSENT and name == self.question == QUESTION:
            return next(filter(is_conversation, (find(values, other) for other in CONVERSATIONS)), ABSENT)
        return found


def text_columns(rows: Sequence[dict[str, Any]]) -> list[str]:
    """The columns that hold words which a model might need."""
    names = (name for name in dict.fromkeys(name for row in rows for name in row) if not ID.fullmatch(plain_name(name)))
    return [name for name in names if _is_text([row[name] for row in rows if name in row])]


def _reference(value: Any, place: str) -> Any:
    is_silent = is_conversation(value) and not as_messages(value, place)[-1]["content"]
    return None if value is ABSENT or is_blank(value) or is_silent else value


def _is_text(values: Sequence[Any]) -> bool:
    """Detects a column of words or options. A single word that every row shares is a label, such as the source."""
    inner = [one for value in values for one in (value.values() if isinstance(value, dict) else [value])]
    texts = [value for value in values if isinstance(value, str) and LETTER.search(value)]
    is_label = len(texts) == len(values) > 1 and len(set(texts)) == 1 and " " not in texts[0]
    return any(one and isinstance(one, list) for one in inner) or (bool(texts) and not is_label)


def _fill_prompt(prompt: str, values: Mapping[str, Any]) -> str:
    """Fills the column names in braces. `str.format` is not used, because it would expose attributes."""

    def piece(found: re.Match[str]) -> str:
        if found["column"]:
            return _prompt_text(values[found["column"]])
        if found["escape"] and "\n" not in prompt:  # a shell passes \n on as two characters
            return "\n" if found[0] == r"\n" else r"\n"
        return found["literal"] or found[0]

    return PIECE.sub(piece, prompt).strip()


def _prompt_text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(as_text, value))
    return "" if is_blank(value) else as_text(value)

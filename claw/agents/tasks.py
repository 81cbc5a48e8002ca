"""Reads a program's task files. Only the program knows what the columns mean, so claw guesses from their content."""

import json
import logging
from collections.abc import Iterable
from typing import Any

from claw.config.schema import SplitBy
from claw.config.sources import ProgramsConfig
from claw.data.identity import FEW, Listing, Task, identity_of, name_of_row, name_of_text, with_split_key
from claw.data.taskfiles import read_tasks, row_for, seeds_of_test_rows
from claw.data.taskfiles.columns import ABSENT, IDS, find, name_list, no_column_error, plain_name
from claw.data.taskfiles.questions import ANSWER_LIKE, ID, LETTER
from claw.data.taskfiles.splits import splits_of
from claw.data.taskfiles.values import as_text, normalize_text

log = logging.getLogger(__name__)

USUAL_QUESTIONS = ("question", "problem", "prompt", "messages", "conversations")
SAMPLED_ROWS = 1000  # rows of each file that are used to guess the question column


class TaskFiles:
    """The training and test rows, and the columns by which two rows count as the same task."""

    def __init__(self, env: ProgramsConfig, file: str, split_by: SplitBy = SplitBy.identity) -> None:
        split, test_split = splits_of(env.split, env.test_split)
        test_file = env.test_tasks or (env.test_split and file)
        self._rows = read_tasks(file, env.encoding, split)
        self._test_rows = read_tasks(test_file, env.encoding, test_split) if test_file else []
        self.test_seeds = seeds_of_test_rows(self._test_rows)
        self._question = [env.question] if env.question else self._likely_question(split_by)
        self._compared = bool(env.question or self._test_rows or split_by is SplitBy.identity)
        if not env.question:
            log.info("Rows with the same %s are one task (env.question).", name_list(self._question))
            return
        for place, values in (*self._rows, *self._test_rows):
            if find(values, env.question) is ABSENT:
                raise no_column_error(place, env.question, values)

    def number(self, seed: int) -> int:
        return seed if seed in self.test_seeds else seed % len(self._rows)

    def task(self, seed: int) -> dict[str, Any]:
        return row_for(seed, self._rows, self._test_rows).values

    def listing(self) -> Listing:
        return Listing(list(map(self._listed, range(len(self._rows)))), list(map(self._listed, self.test_seeds)))

    def _listed(self, seed: int) -> Task:
        row = self.task(seed)
        words = {name: _words(find(row, name)) for name in self._question}
        question = " ".join(text for name, text in words.items() if not _is_id(name))
        whole = {name: value for name, value in row.items() if name.lower() not in IDS} or row
        content = "\n".join(words.values()) if self._compared else json.dumps(whole, sort_keys=True)
        identity = name_of_text(question.strip() or content)
        names = {identity, identity_of(content), name_of_row(row)}
        return with_split_key(Task(seed, identity, content, tuple(sorted(names))), row)

    def _likely_question(self, split_by: SplitBy) -> list[str]:
        """Guesses among the columns that both files have: one with a usual name, or the wordiest, or else all."""
        rows = [*self._rows[:SAMPLED_ROWS], *self._test_rows[:SAMPLED_ROWS]]
        first = self._rows[0].values
        last = (self._test_rows or self._rows)[0].values
        shared = [name for name in last if name.lower() not in IDS and find(first, name) is not ABSENT]
        if split_by is SplitBy.identity:
            plain = [name for name in shared if not _is_id(name) and not ANSWER_LIKE.search(plain_name(name))]
            shared = plain or shared
        texts = {name: {_words(find(row.values, name)) for row in rows} for name in shared}
        spaces = {name: sum(text.count(" ") for text in some) for name, some in texts.items() if len(some) > 1}
        likely = [name for name in USUAL_QUESTIONS if find(texts, name) is not ABSENT]
        if any(spaces.values()):
            likely.append(max(spaces, key=spaces.__getitem__))
        if not likely or (split_by is SplitBy.identity and _is_prompt(find(texts, likely[0]), texts.values())):
            return shared
        return likely[:1]


def _is_id(column: str) -> bool:
    return bool(ID.fullmatch(plain_name(column)))


def _is_prompt(own: set[str], columns: Iterable[set[str]]) -> bool:
    """Whether a column holds instructions and not questions.

    It does if it has one value, or only a few while another column of words has many times as many.
    """
    worded = (len(some) for some in columns if any(map(LETTER.search, some)))
    return len(own) == 1 or (len(own) < FEW and max(worded, default=0) > FEW * len(own))


def _words(value: Any) -> str:
    """Returns a value's text, normalised across case, spacing and format. A conversation gives its user messages."""
    if isinstance(value, dict):
        role = value.get("role", value.get("from"))
        if role in ("user", "human"):
            return _words(value.get("content", value.get("value")))
        return "" if role in ("system", "assistant", "gpt") else _words([value[name] for name in sorted(value)])
    if isinstance(value, list):
        return " ".join(filter(None, map(_words, value)))
    return "" if value is ABSENT or value is None else normalize_text(as_text(value))

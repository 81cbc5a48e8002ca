"""Reads a program's task files. Only the program knows what the columns mean, so claw guesses from their content."""

import json
import logging
from collections.abc import Sequence
from typing import Any

from claw.config.sources import ProgramsConfig
from claw.envs import Observation
from claw.envs.taskfiles import Row, read_tasks, row_for, seeds_of_test_rows
from claw.envs.taskfiles.columns import ABSENT, IDS, find, name_list, no_column_error
from claw.envs.taskfiles.splits import splits_of
from claw.envs.taskfiles.values import as_text, normalize_text

log = logging.getLogger(__name__)

USUAL_QUESTIONS = ("question", "problem", "prompt", "messages", "conversations")
SAMPLED_ROWS = 1000  # rows of each file that are used to guess the question column


class TaskFiles:
    """The training and test rows, and the key by which two rows count as the same task."""

    def __init__(self, env: ProgramsConfig, file: str) -> None:
        split, test_split = splits_of(env.split, env.test_split)
        test_file = env.test_tasks or (env.test_split and file)
        self._rows = read_tasks(file, env.encoding, split)
        self._test_rows = read_tasks(test_file, env.encoding, test_split) if test_file else []
        self.test_seeds = seeds_of_test_rows(self._test_rows)
        self._question = [env.question] if env.question else self._likely_question()
        for place, values in (*self._rows, *self._test_rows) if env.question else ():
            if find(values, self._question[0]) is ABSENT:
                raise no_column_error(place, self._question[0], values)
        if self._question and not env.question:
            log.info("Rows that match a test row in %s are not trained on (env.question).", name_list(self._question))

    def number(self, seed: int) -> int:
        return seed if seed in self.test_seeds else seed % len(self._rows)

    def task(self, seed: int) -> dict[str, Any]:
        return row_for(seed, self._rows, self._test_rows).values

    def start(self, seed: int) -> Observation:
        row = self.task(seed)
        content = {name: value for name, value in row.items() if name.lower() not in IDS} or row
        key = "\n".join(_words(find(row, name)) for name in self._question) if self._question else None
        return Observation(json.dumps(content, sort_keys=True), key=key)

    def _likely_question(self) -> list[str]:
        """Guesses among the columns that both files have: one with a usual name, or the wordiest, or else all."""
        if not self._test_rows:
            return []
        first, first_test = self._rows[0].values, self._test_rows[0].values
        shared = [name for name in first_test if name.lower() not in IDS and find(first, name) is not ABSENT]
        if usual := [name for name in USUAL_QUESTIONS if find(dict.fromkeys(shared), name) is not ABSENT]:
            return usual[:1]
        spaces = {name: _spaces([*self._rows[:SAMPLED_ROWS], *self._test_rows[:SAMPLED_ROWS]], name) for name in shared}
        return [max(shared, key=spaces.__getitem__)] if any(spaces.values()) else shared


def _spaces(rows: Sequence[Row], name: str) -> int:
    """Counts the spaces in a column's distinct values. A text that every row shares counts as zero."""
    texts = {_words(find(row.values, name)) for row in rows}
    return sum(text.count(" ") for text in texts) if len(texts) > 1 else 0


def _words(value: Any) -> str:
    """Returns a value's text, normalised across case, spacing and format. A conversation gives its user messages."""
    if isinstance(value, dict):
        if (role := value.get("role", value.get("from"))) in ("user", "human"):
            return _words(value.get("content", value.get("value")))
        return "" if role in ("system", "assistant", "gpt") else _words([value[name] for name in sorted(value)])
    if isinstance(value, list):
        return " ".join(filter(None, map(_words, value)))
    return "" if value is ABSENT or value is None else normalize_text(as_text(value))

"""One question, one reply, and a check."""

import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from claw.config.checks import locate
from claw.envs.base import Observation, Transition
from claw.envs.from_file import FileEnvironment
from claw.envs.qa import gym
from claw.envs.qa.checks import CHECKS, as_number, final_answer, marked
from claw.errors import ClawError
from claw.taskfiles import Row, read_tasks


@dataclass
class QA(FileEnvironment):
    """`tasks` is a file, or reasoning_gym:NAME."""

    generator: dict[str, Any] = field(default_factory=dict)  # reasoning-gym's settings for that task
    check: str = "auto"  # or module.function, which takes the reply and the answer, and gives 0 to 1
    hint: str | None = "The answer is {answer}."
    system_prompt: str = ""
    prefill: str = ""
    choices: list[str] = field(default_factory=list)

    local_options = ("tasks", "test_tasks", "check", "generator")

    def __post_init__(self) -> None:
        if self.check not in CHECKS and "." not in self.check:
            raise ValueError(f"check is one of {', '.join(CHECKS)}, or module.function, and not '{self.check}'.")
        self._check = CHECKS.get(self.check) or locate(self.check)
        self._gym = None
        if self.tasks and self.tasks.startswith(gym.PREFIX):
            self._gym = gym.open_gym(self.tasks.removeprefix(gym.PREFIX), json.dumps(self.generator))
            if self.test_tasks:
                raise ValueError("reasoning-gym scores only its own tasks. Leave env.test_tasks out.")
        else:
            super().__post_init__()

    def read(self, file: str) -> Sequence[Row]:
        if self.check in CHECKS:
            _check_answers(file, (self.question, self.answer), self.encoding, self.check == "numeric")
        return read_tasks(file, (self.question, self.answer), self.encoding)

    def reset(self, seed: int) -> Observation:
        return self._pose(self._gym.task(seed)) if self._gym else super().reset(seed)

    def test_seeds(self) -> Sequence[int]:
        return () if self._gym else super().test_seeds()

    def reference_reply(self) -> str | None:
        return None if self._task[self.answer] is None else _answers(self._task[self.answer])[0]

    def start(self, task: dict[str, Any]) -> Observation:
        if self._gym:
            raise TypeError("reasoning-gym's scorers trust their tasks, so those can only be chosen by seed.")
        return self._pose(task)

    def _pose(self, task: dict[str, Any]) -> Observation:
        self._task, question = task, _text(task[self.question])
        # A question that is in the file twice, in other case or spacing, must fall on one side of the split.
        key = " ".join(question.casefold().split())
        return Observation(question, tuple(self.choices), self.prefill, key=key, row=None if self._gym else task)

    def step(self, reply: str) -> Transition:
        answers = _answers(self._task[self.answer])
        reply = reply if marked(reply) else reply.removeprefix(self.prefill.rstrip(" "))
        if self._gym and self.check == "auto":
            score = self._gym.score(final_answer(reply, answers[0]), self._task)
        else:
            score = max(float(self._check(reply, answer)) for answer in answers)
        known = self._task[self.answer] is not None
        info = {"hint": self.hint.replace("{answer}", answers[0])} if self.hint and known else {}
        return Transition(Observation("Right." if score >= 1 else "Wrong."), score, True, score >= 1, info)


@lru_cache(maxsize=4)
def _check_answers(file: str, columns: tuple[str, str], encoding: str | None, numeric: bool) -> None:
    """Once for a file, of which a server makes hundreds of environments."""
    for place, row in read_tasks(file, columns, encoding):
        if isinstance(row[columns[1]], dict):
            raise ClawError(f"{place}: the answer is an object. Give text or a list, or a function for env.check.")
        if numeric and any(as_number(answer) is None for answer in _answers(row[columns[1]])):
            raise ClawError(f"{place}: {row[columns[1]]!r} is not a number. Mend it, or use env.check=auto.")


def _answers(given: Any) -> list[str]:
    """Any one of a list is right."""
    return [_text(one) for one in (given if isinstance(given, list) else [given])]


def _text(value: Any) -> str:
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value).replace("\N{NO-BREAK SPACE}", " ").strip()
    whole = isinstance(value, float) and value.is_integer()  # a column with a gap turns 4 into 4.0
    return json.dumps(int(value) if whole else value, ensure_ascii=False)

"""One question, one reply, and a check."""

import json
import unicodedata
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from omegaconf import MISSING

from claw.config.checks import locate
from claw.envs.base import Environment, Observation, Transition
from claw.envs.qa.checks import CHECKS, as_number, final_answer
from claw.errors import ClawError, first_line
from claw.seeds import SEED_LIMIT
from claw.taskfiles import read_tasks

GYM = "reasoning_gym:"


@dataclass
class QA(Environment):
    tasks: str | None = MISSING  # a file, or reasoning_gym:NAME. None takes only tasks that are handed in
    question: str = "question"
    answer: str = "answer"
    encoding: str | None = None
    generator: dict[str, Any] = field(default_factory=dict)  # reasoning-gym's settings for that task
    check: str = "auto"  # or module.function, which takes the reply and the answer, and gives 0 to 1
    hint: str | None = "The answer is {answer}."
    system_prompt: str = ""
    prefill: str = ""
    choices: list[str] = field(default_factory=list)

    local_options = ("tasks", "check", "generator")

    def __post_init__(self) -> None:
        if self.check not in CHECKS and "." not in self.check:
            raise ValueError(f"check is one of {', '.join(CHECKS)}, or module.function, and not '{self.check}'.")
        self._check = CHECKS.get(self.check) or locate(self.check)
        self._rows, self._gym = [], None
        if self.tasks and self.tasks.startswith(GYM):
            self._gym = _open_gym(self.tasks.removeprefix(GYM), json.dumps(self.generator))
        elif self.tasks:
            self._rows = read_tasks(self.tasks, (self.question, self.answer), self.encoding)
        for place, row in self._rows if self.check == "numeric" else ():
            if any(as_number(answer) is None for answer in _answers(row[self.answer])):
                raise ClawError(f"{place}: {row[self.answer]!r} is not a number. Mend it, or use env.check=auto.")

    def reset(self, seed: int) -> Observation:
        if self._gym:
            return self.start(self._gym[seed % SEED_LIMIT])
        if not self._rows:
            raise ValueError("it has no tasks. Set env.tasks to a file.")
        return self.start(self._rows[seed % len(self._rows)].values)

    def start(self, task: dict[str, Any]) -> Observation:
        self._task, question = task, _text(task[self.question])
        # A question that is in the file twice, in other case or spacing, must fall on one side of the split.
        return Observation(question, tuple(self.choices), self.prefill, key=" ".join(question.casefold().split()))

    def step(self, reply: str) -> Transition:
        answers, reply = _answers(self._task[self.answer]), reply.removeprefix(self.prefill.rstrip(" "))
        if self._gym and self.check == "auto":
            score = float(self._gym.score_answer(final_answer(reply), self._task))
        else:
            score = max(float(self._check(reply, answer)) for answer in answers)
        known = self.hint and self._task[self.answer] is not None
        info = {"hint": self.hint.replace("{answer}", answers[0])} if self.hint and known else {}
        return Transition(Observation("Right." if score >= 1 else "Wrong."), score, True, score >= 1, info)


def _answers(given: Any) -> list[str]:
    """Any one of a list is right."""
    return [_text(one) for one in (given if isinstance(given, list) else [given])]


def _text(value: Any) -> str:
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value).replace("\N{NO-BREAK SPACE}", " ").strip()
    whole = isinstance(value, float) and value.is_integer()  # a column with a gap turns 4 into 4.0
    return json.dumps(int(value) if whole else value, ensure_ascii=False)


@lru_cache(maxsize=4)
def _open_gym(name: str, settings: str) -> Any:
    try:
        import reasoning_gym
    except ImportError as error:
        raise ClawError("reasoning-gym is not installed. Run: pip install 'claw-rl[reasoning-gym]'") from error
    try:
        return reasoning_gym.create_dataset(name, **{"seed": 0, "size": SEED_LIMIT} | json.loads(settings))
    except (ValueError, TypeError, AssertionError) as error:
        raise ClawError(
            f"reasoning-gym cannot make '{name}': {first_line(error)}. Check env.tasks and env.generator."
        ) from error

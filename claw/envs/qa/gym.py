"""reasoning-gym's tasks, and its scorers."""

import inspect
import json
import re
from functools import lru_cache
from typing import Any

from claw.errors import ClawError, first_line
from claw.seeds import SEED_LIMIT

PREFIX = "reasoning_gym:"
EVALUATES = re.compile(r"(?<![\w.])(eval|exec)\(|parse_expr|sympify|sympy|\bsp\.")
ARITHMETIC = re.compile(
    r"(?:[-+*/^=,\s()\[\]]|\d*+\.?\d++|(?:[A-Za-z]|sin|cos|tan|a(?:sin|cos|tan)|exp|log|sqrt|pi)\b)*+"
)
# A tower of powers, or one huge power, would keep Python busy for good.
ENDLESS = re.compile(r"(\*\*|\^)\s*+(\d{3}|\d*+\.?\d*+\s*+(\*\*|\^)|[-+]?\s*+\([^)]*(\*|\^|\d{3}))")


class Gym:
    def __init__(self, name: str, settings: str) -> None:
        try:
            import reasoning_gym
        except ImportError as error:
            raise ClawError("reasoning-gym is not installed. Run: pip install 'claw-rl[reasoning-gym]'") from error
        try:
            self._tasks = reasoning_gym.create_dataset(name, **{"seed": 0, "size": SEED_LIMIT} | json.loads(settings))
        except (ValueError, TypeError, AssertionError) as error:
            problem = f"reasoning-gym cannot make '{name}': {first_line(error)}."
            raise ClawError(f"{problem} Check env.tasks and env.generator.") from error
        self._evaluates = bool(EVALUATES.search(inspect.getsource(type(self._tasks))))

    def task(self, seed: int) -> dict[str, Any]:
        return self._tasks[seed % SEED_LIMIT]

    def score(self, answer: str, task: dict[str, Any]) -> float:
        """Some scorers run the answer as Python. They are shown only the reference itself, or plain arithmetic."""
        harmless = ARITHMETIC.fullmatch(answer) and not ENDLESS.search(answer)
        if self._evaluates and answer != task["answer"] and not harmless:
            return 0.0
        return float(self._tasks.score_answer(answer, task))


@lru_cache(maxsize=4)
def open_gym(name: str, settings: str) -> Gym:
    return Gym(name, settings)

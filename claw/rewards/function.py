"""`reward=function`: the user's own Python function reads the whole episode."""

import inspect
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from claw.config.checks import locate
from claw.records import Episode, Failure, Group
from claw.rewards.scorer import Scorer, sound


@dataclass
class Function(Scorer):
    function: str = MISSING
    arguments: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._function = locate(self.function)
        if not callable(self._function):
            raise ValueError(f"'{self.function}' is no function.")
        with suppress(ValueError):  # some built-in ones have no signature
            inspect.signature(self._function).bind([], **self.arguments)

    def score(self, groups: Sequence[Group]) -> None:
        for episode in sound(groups):
            if failure := self._score(episode):
                episode.fail(failure)

    def _score(self, episode: Episode) -> Failure | None:
        try:
            given = self._function(episode.conversation(), **self.arguments)
        except Exception as error:  # it is the user's code, so what it raises costs only this episode
            return Failure("reward_error", f"{self.function} raised {type(error).__name__}: {error}")
        reward, hint = (given.get("reward"), given.get("hint")) if isinstance(given, dict) else (given, None)
        if not (_is_number(reward) and isinstance(hint, str | None)):
            shapes = 'a finite number, or {"reward": 1, "hint": "..."}'
            return Failure("bad_reward", f"{self.function} must give {shapes}, not {repr(given)[:200]}.")
        episode.pay(float(reward))  # type: ignore[arg-type]
        for turn in episode.turns:
            turn.hint = hint or None
        return None


def _is_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False

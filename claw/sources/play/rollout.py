"""An episode under way."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, TypeGuard, TypeVar

from claw.config.schema import EnvConfig
from claw.envs import Observation, Transition
from claw.policy.policy import Call
from claw.records import Ending, Episode, Failure, Feedback
from claw.seeds import derive_seed
from claw.sources.play.agent import Agent

Result = TypeVar("Result")


@dataclass
class Rollout:
    """An episode with its agent, its clock and its budgets."""

    episode: Episode
    task: int | dict[str, Any]  # what the environment starts from
    seed: int  # for sampling
    agent: Agent
    expected: Observation | None = None  # how this task began when it was put into its split
    seconds: dict[str, float] = field(default_factory=lambda: {"model": 0.0, "env": 0.0, "total": 0.0})
    deadline: float | None = None

    def fail(self, failure: Failure) -> None:
        """An episode that breaks off is no success, whatever its last step said."""
        self.episode.success = False
        self.episode.fail(failure)

    def accept(self, result: Result | Failure) -> TypeGuard[Result]:
        """Returns whether it is a result. A failure ends the episode."""
        if isinstance(result, Failure):
            self.fail(result)
        return not isinstance(result, Failure)

    @contextmanager
    def catching_agent_errors(self) -> Iterator[None]:
        """An error in the user's agent fails only this episode."""
        try:
            yield
        except Exception as error:
            self.fail(Failure("agent_error", f"The agent raised {type(error).__name__}: {error}"))

    def call(self, budgets: EnvConfig) -> Call:
        turns, now = self.episode.turns, self.agent.observations[-1]
        return Call(
            deepcopy(self.agent.messages()),  # it may go on writing in its own list
            derive_seed(self.seed, len(turns)),
            now.prefill,
            now.choices,
            previous=turns[-1] if turns else None,
            tools=now.tools,
            max_prompt_tokens=budgets.max_prompt_tokens,
            max_tokens=self._tokens_left(budgets),
            deadline=self.deadline,
        )

    def record(self, step: Transition, budgets: EnvConfig) -> None:
        turn, seen = self.episode.turns[-1], step.observation
        turn.next_state, turn.next_board, turn.reward = seen.text, seen.board, step.reward
        turn.feedback = _feedback(step.info)
        turn.next_role = "tool" if seen.role == "tool" else "environment"
        self.episode.success, left = step.success, self._tokens_left(budgets)
        if step.done or (left is not None and left <= 0):
            self.episode.ending = Ending.DONE if step.done else Ending.OUT_OF_TOKENS
        with self.catching_agent_errors():
            self.agent.observe(turn.reply, step)

    def in_time(self) -> bool:
        late = self.deadline is not None and time.monotonic() > self.deadline
        return not late or self.accept(Failure("timeout", "The episode took longer than env.max_seconds."))

    def _tokens_left(self, budgets: EnvConfig) -> int | None:
        written = sum(len(turn.completion.ids) for turn in self.episode.turns)
        return None if budgets.max_response_tokens is None else budgets.max_response_tokens - written


def _feedback(info: dict[str, Any]) -> Feedback:
    metrics = info.get("metrics", {}).get("turn_metrics", {})
    parts = {name: one for name, one in metrics.items() if name.endswith("_reward") and isinstance(one, int | float)}
    return Feedback(info.get("verdict"), info.get("hint"), parts, info.get("checked") is not False, info)

"""`reward=function`: the user's own Python function, or one that was written for TRL or verl."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import MISSING

from claw.config.schema import EnvConfig, number
from claw.records import Episode, Failure, Group
from claw.rewards.caller import Caller
from claw.rewards.conventions import Score, convention_of
from claw.rewards.scorer import Resources, Scorer, scorable


@dataclass
class Function(Scorer):
    """Its parameters tell how the function is called."""

    function: str = MISSING
    arguments: dict[str, Any] = field(default_factory=dict)
    timeout_s: float = number(120.0, above=0)
    parallel: int = number(8, at_least=1)
    in_process: bool = False

    def __post_init__(self) -> None:
        in_script = self.function.startswith("__main__")  # which a worker cannot import
        self._caller = Caller(self.function, self.timeout_s, self.parallel, self.in_process or in_script)
        self._convention = convention_of(self.function, self._caller.description.signature, self.arguments)
        self._is_qa = False

    def open(self, resources: Resources) -> None:
        self._caller.stop_requested = lambda: resources.stop_requested()
        env, convention = resources.config.env, self._convention
        options = env.options if isinstance(env, EnvConfig) else vars(env)
        convention.answer_column = options.get("answer", "answer") or ""
        convention.data_source = Path(options.get("tasks") or env.name).stem
        convention.steps = resources.config.steps or 0
        self._is_qa = env._target_ == "claw.envs.qa.QA"

    def score(self, groups: Sequence[Group]) -> None:
        if not (episodes := scorable(groups)):
            return
        calls = self._convention.calls(episodes)
        each, scores = len(episodes) // len(calls), list[Score | Failure]()
        for result in self._caller.run(calls):
            scores += [result] * each if isinstance(result, Failure) else self._convention.read(result, each)
        for episode, score in zip(episodes, scores, strict=True):
            if isinstance(score, Failure):
                episode.fail(score)
            else:
                self._pay(episode, score)

    def close(self) -> None:
        self._caller.close()

    def _pay(self, episode: Episode, score: Score) -> None:
        episode.pay(score.reward)
        episode.measures |= score.measures
        for turn in episode.turns:
            turn.hint = score.hint or None
        if self._is_qa and episode.row and episode.row.get(self._convention.answer_column) is None:
            # With no answer to check against, the function is the only judge.
            episode.success = score.reward >= 1 if score.success is None else score.success

"""`reward=relative`: the replies of a group are scored against each other, by an objective that is one sentence."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from omegaconf import MISSING

from claw.config.schema import number
from claw.records import Episode, Failure, Group, Turn
from claw.rewards.cases import shorten
from claw.rewards.grades import Contest, Grade, GradePrompts, Grader, LabelGrader, WordGrader
from claw.rewards.models import JudgeSettings
from claw.rewards.scorer import Reads, Resources, Scorer, scorable
from claw.rewards.text import is_degenerate, overlap, repeated_share
from claw.services.http.calls import CallError


class Mode(StrEnum):
    pointwise = "pointwise"
    listwise = "listwise"


@dataclass
class Relative(JudgeSettings, Scorer):
    objective: str = MISSING
    mode: Mode = Mode.pointwise
    objective_weight: float = number(0.5, at_least=0)
    relevance_weight: float = number(0.3, at_least=0)
    diversity_weight: float = number(0.2, at_least=0)
    cut_off_factor: float = number(0.5, at_least=0, at_most=1)
    remembered_replies: int = number(0, at_least=0)
    prompts: GradePrompts = field(default_factory=GradePrompts)

    reads = Reads.siblings

    def open(self, resources: Resources) -> None:
        self._remembered: deque[str] = deque(maxlen=self.remembered_replies)
        self._grader: Grader = self.connect(
            resources,
            lambda model: LabelGrader(model, self.prompts),
            lambda model: WordGrader(model, self.prompts, self),
        )

    def score(self, groups: Sequence[Group]) -> None:
        fields = [episodes for group in groups if (episodes := scorable([group]))]
        contests = [self._contest(episodes) for episodes in fields]
        grader, wanted = self._grader, self.objective
        suited = (grader.rank if self.mode is Mode.listwise else grader.grade)(contests, wanted)
        relevant = grader.grade(contests, self.prompts.relevance) if self.relevance_weight else suited
        for episodes, grades, relevances in zip(fields, suited, relevant, strict=True):
            earlier = list(self._remembered.copy())
            standings = _stretched(grades)
            for episode, grade, standing, relevance in zip(episodes, grades, standings, relevances, strict=True):
                if error := next((one for one in (grade, relevance) if isinstance(one, CallError)), None):
                    episode.fail(Failure("judge_failed", str(error)))
                    continue
                others = [_reply(other) for other in episodes if other is not episode] + earlier
                diversity = 1 - max((overlap(_reply(episode), other) for other in others), default=0.0)
                parts: dict[str, Any] = {"objective": grade, "relevance": relevance, "diversity": diversity}
                counted: dict[str, Any] = {**parts, "objective": standing}
                self._pay(episode, parts, counted)
            self._remembered.extend(map(_reply, episodes))

    def _contest(self, episodes: list[Episode]) -> Contest:
        replies = [shorten(_reply(episode), self.max_chars) for episode in episodes]
        return Contest(shorten(episodes[0].turns[0].request, self.max_chars), replies)

    def _pay(self, episode: Episode, logged: dict[str, float], counted: dict[str, float]) -> None:
        weights = {name: weight for name in counted if (weight := getattr(self, f"{name}_weight"))}
        quality = min(map(self._quality, episode.turns))
        episode.pay(quality * sum(weight * counted[name] for name, weight in weights.items()))
        episode.measures |= {f"relative/{name}": logged[name] for name in weights} | {"relative/quality": quality}
        for turn in episode.turns:
            turn.hint = self.objective

    def _quality(self, turn: Turn) -> float:
        fluency = 0.0 if is_degenerate(turn.reply) else 1 - repeated_share(turn.reply)
        return fluency * (self.cut_off_factor if turn.completion.stop_reason == "length" else 1)


def _stretched(grades: list[Grade]) -> list[Grade]:
    """From 0 to 1, as a ranking is. A judge's grades crowd together, and the other parts would drown them."""
    given = [grade for grade in grades if not isinstance(grade, CallError)]
    low, width = min(given, default=0), max(given, default=0) - min(given, default=0)
    return [one if isinstance(one, CallError) else (one - low) / width if width else 0.5 for one in grades]


def _reply(episode: Episode) -> str:
    return "\n".join(turn.reply for turn in episode.turns)

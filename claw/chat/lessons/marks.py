"""Tells how well replies follow a lesson, without knowing what the lesson means.

A lesson's marks are the tokens that it makes much more or much less common: "1." and "**" for a layout, "vous" for a
language, the end token for a length. Counting them needs no model, so every version is measured by the same rule.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from claw.records import Turn

MIN_DIFFERENCE = 0.15  # between the shares of replies that have a token, with the lesson and without
LEVELS = 0.5, 1.0  # of strength. The first shows replies that ignore a lesson, and the second those that go halfway


@dataclass
class Marks:
    weights: Sequence[tuple[int, float]]  # each token with its difference
    plain_score: float  # of the average reply without the lesson
    bar: Sequence[float] = ()  # the `shares` that the lesson got in the prompt

    @classmethod
    def between(cls, told: Sequence[Turn], plain: Sequence[Turn]) -> "Marks":
        """From replies to the same prompts, with the lesson and without."""
        with_lesson, without = _token_shares(told), _token_shares(plain)
        differences = {token: with_lesson[token] - without[token] for token in with_lesson | without}
        weights = [(token, weight) for token, weight in differences.items() if abs(weight) >= MIN_DIFFERENCE]
        return cls(weights, sum(weight * without[token] for token, weight in weights))

    def strength(self, turn: Turn) -> float:
        """0 for the average reply without the lesson, and 1 for the average reply with it."""
        tokens = set(turn.completion.ids)
        score = sum(weight for token, weight in self.weights if token in tokens)
        return (score - self.plain_score) / sum(weight**2 for _, weight in self.weights)

    def shares(self, turns: Sequence[Turn]) -> list[float]:
        """For each level, the share of the replies that reach it."""
        return [fmean(self.strength(turn) >= level for turn in turns) for level in LEVELS]

    def reached_by(self, turns: Sequence[Turn], slack: float = 0.0) -> bool:
        return all(share + slack >= least for share, least in zip(self.shares(turns), self.bar, strict=True))


def _token_shares(turns: Sequence[Turn]) -> Counter[int]:
    counts = Counter(token for turn in turns for token in set(turn.completion.ids))
    return Counter({token: count / len(turns) for token, count in counts.items()})

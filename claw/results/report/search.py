"""Measures how much best-of-N sampling gains over a single try."""

import math
from collections.abc import Sequence
from statistics import fmean

from claw.records import Episode, Group, episodes_of
from claw.results.report.statistics import mean, share
from claw.results.report.tables import Table


def compare(single: Sequence[Group], tried: Sequence[Group], title: str) -> Table:
    """The reward picks the best try, and the environment decides success. A try without a score is never picked."""
    count, usual = len(tried[0].episodes), [episode.success for episode in episodes_of(single)]
    at_random = [fmean(episode.success for episode in group.scored or group.episodes) for group in tried]
    best = [max(group.episodes, key=_score).success for group in tried]
    ceiling = [any(episode.success for episode in group.episodes) for group in tried]
    greedy = all(turn.completion.temperature == 0 for episode in episodes_of(single) for turn in episode.turns)
    estimates = {
        "greedy" if greedy else "one try": share(sum(usual), len(usual)),
        f"a random pick of {count}": mean(at_random),
        f"best of {count}": share(sum(best), len(best)),
        f"any of {count} (the ceiling)": share(sum(ceiling), len(ceiling)),
        "best less random, task by task": mean([one - other for one, other in zip(best, at_random, strict=True)]),
    }
    rows = [[name, *(round(value, 3) for value in vars(one).values())] for name, one in estimates.items()]
    return Table(f"{title}, with 95% intervals", ["choice", "success", "low", "high"], rows)


def _score(episode: Episode) -> float:
    return -math.inf if episode.outcome is None else episode.outcome

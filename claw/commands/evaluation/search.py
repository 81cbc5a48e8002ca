"""`claw eval best_of=N` and `beam=W`: the reward chooses, and the environment decides success."""

from collections.abc import Sequence
from operator import sub
from statistics import fmean
from typing import Any

from claw.commands.evaluation.scores import estimate
from claw.commands.evaluation.subjects import Subject, refuse_unsearchable
from claw.config.commands import EvaluationConfig
from claw.config.sources import ChatConfig
from claw.errors import ClawError
from claw.records import Group, episodes_of, turns_of
from claw.results.report.statistics import mean
from claw.results.table import Table
from claw.rewards.scorer import Reads, make_scorer
from claw.rollouts.search import BeamResult, beam_search, score_of

DEFAULT_EXPAND = 4


def check_search(settings: EvaluationConfig, subjects: Sequence[Subject]) -> bool:
    """Returns whether one is asked for."""
    if settings.expand and not settings.beam:
        raise ClawError("expand belongs to a beam search. Add beam=W, such as beam=2.")
    if settings.best_of == 1 and not settings.beam:
        return False
    name, config = "beam" if settings.beam else "best_of", subjects[0].config
    if len(subjects) > 1 or settings.k:
        raise ClawError(f"{name} scores one checkpoint in its own way. Leave out k, and any second checkpoint.")
    if Reads.next_state in make_scorer(config.reward).reads or isinstance(config.env, ChatConfig):
        raise ClawError(f"{name} needs tasks to play, and a reward that chooses: reward=agentrm reward.model=MODEL.")
    if settings.beam:
        refuse_unsearchable(subjects[0])
    return True


def search_with_beam(source: Any, settings: EvaluationConfig, version: int) -> BeamResult:
    return beam_search(source, source.tasks.evaluation, settings.beam or 1, settings.expand or DEFAULT_EXPAND, version)


def best_of(source: Any, tries: int, version: int, beam: BeamResult | None) -> list[Group]:
    """Plays each task `tries` times. With a beam and one try, adds tries until it has sampled as many tokens."""
    config = source.config
    config.eval.episodes_per_task, config.eval.temperature = tries, config.sampling.temperature
    groups: list[Group] = source.evaluate(version)
    while beam and tries == 1 and 0 < _tokens(groups) < beam.sampled_tokens:
        more = source.play(source.tasks.evaluation, 1, ("best_of", len(groups[0].episodes)), version)
        groups = [Group(one.episodes + other.episodes) for one, other in zip(groups, more, strict=True)]
    return groups


def search_table(single: Sequence[Group], tried: Sequence[Group], beam: BeamResult | None, title: str) -> Table:
    """A try without a score is never picked."""
    count, tokens = len(tried[0].episodes), _tokens(tried)
    at_random = [fmean(episode.success for episode in group.scored or group.episodes) for group in tried]
    best = [max(group.episodes, key=score_of).success for group in tried]
    ceiling = [any(episode.success for episode in group.episodes) for group in tried]
    once = [episode.success for episode in episodes_of(single)]
    greedy = all(turn.completion.temperature == 0 for turn in turns_of(single))
    rows: list[tuple] = [
        ("greedy" if greedy else "one try", estimate(once), _tokens(single)),
        (f"a random pick of {count}", mean(at_random), tokens),
        (f"best of {count}", estimate(best), tokens),
        (f"any of {count} (the ceiling)", estimate(ceiling), tokens),
        ("best less random, task by task", mean(list(map(sub, best, at_random))), ""),
    ]
    if beam:
        found = [episode.success for episode in beam.best]
        rows.append(("beam", estimate(found), beam.sampled_tokens))
        rows.append(("beam less best, task by task", mean(list(map(sub, found, best))), ""))
    columns = ["choice", "success", "low", "high", "sampled tokens"]
    return Table(f"{title}, with 95% intervals", columns, [[name, *value.cells(), cost] for name, value, cost in rows])


def _tokens(groups: Sequence[Group]) -> int:
    return sum(len(turn.completion.ids) for turn in turns_of(groups))

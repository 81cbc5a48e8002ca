"""A turn's advantage: its return against its group's, plus its own verdict."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, mean, pstdev

from claw.config.schema import Credit, MethodConfig
from claw.records import Episode, Group, turns_of


def assign_advantages(groups: Sequence[Group], method: MethodConfig) -> None:
    by_spread = sorted((group for group in groups if group.scored), key=_spread, reverse=True)
    kept = math.ceil(method.keep_groups_share * len(by_spread))
    for turn in turns_of(by_spread[kept:]):
        turn.skipped = turn.skipped or "low_spread"
    verdicts = [turn.verdict for turn in turns_of(groups) if turn.verdict and turn.skipped is None]
    usual = method.verdict_centring * fmean(verdicts or [0])
    for group in by_spread[:kept]:
        if method.credit is Credit.stepwise:
            _compare_turn_by_turn(group, method)
            continue
        for episode, relative in zip(group.scored, _relative_returns(group, method), strict=True):
            for turn, value in zip(episode.turns, relative, strict=True):
                verdict = turn.verdict - usual if turn.verdict else 0
                turn.advantage = method.group_weight * value + method.verdict_weight * verdict


def teaches(group: Group, method: MethodConfig) -> bool:
    turns = [turn for turn in turns_of([group]) if turn.skipped is None]
    judged, hinted = any(turn.verdict for turn in turns), any(turn.hint for turn in turns)
    return bool(turns) and method.learns_from(not group.flat, judged, hinted)


def _compare_turn_by_turn(group: Group, method: MethodConfig) -> None:
    """A turn that no other episode reached keeps its reward as it is."""
    peers = defaultdict(list)
    for episode in group.scored:
        for number, turn in enumerate(episode.turns):
            votes = [vote for vote in turn.votes if vote is not None] or [turn.verdict or 0]
            reward = method.group_weight * (episode.outcome or 0.0) + method.verdict_weight * fmean(votes)
            peers[number].append((turn, reward))
    for some in peers.values():
        rewards = [reward for _, reward in some]
        centre, scale = (mean(rewards), pstdev(rewards) + 1e-6) if len(some) > 1 else (0.0, 1.0)
        for turn, reward in some:
            turn.advantage = (reward - centre) / scale


def _spread(group: Group) -> float:
    return pstdev(episode.outcome or 0.0 for episode in group.scored)


def _relative_returns(group: Group, method: MethodConfig) -> list[list[float]]:
    if group.flat:
        return [[0.0] * len(episode.turns) for episode in group.scored]
    returns = [_returns(episode, method) for episode in group.scored]
    # Means of means: an episode counts once, however many turns it has.
    baseline = fmean(map(fmean, returns))
    deviation = math.sqrt(fmean(fmean((value - baseline) ** 2 for value in values) for values in returns))
    scale = deviation + 1e-6 if method.divide_by_deviation else 1.0
    return [[(value - baseline) / scale for value in values] for values in returns]


def _returns(episode: Episode, method: MethodConfig) -> list[float]:
    if method.credit is Credit.token:
        return [episode.outcome or 0.0] * len(episode.turns)
    return discounted_returns(episode, method.discount)


def discounted_returns(episode: Episode, discount: float) -> list[float]:
    returns, ahead = [], 0.0
    for turn in reversed(episode.turns):
        ahead = (turn.reward or 0.0) + discount * ahead
        returns.append(ahead)
    return returns[::-1]

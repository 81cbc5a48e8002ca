"""Generalised advantage estimation in VAGEN's three forms. A turn's reward comes with its last token."""

import math
from collections.abc import Sequence
from itertools import islice
from statistics import fmean, pvariance, variance

from claw.config.method import Credit, MethodConfig
from claw.records import Episode, Metrics, Turn


def assign_gae(episodes: Sequence[Episode], method: MethodConfig, verdict_baseline: float) -> None:
    """Reads each turn's `values`. A skipped turn passes on its reward, and is left out of the whitening."""
    for episode in episodes:
        verdicts = (turn.verdict - verdict_baseline if turn.verdict else 0 for turn in episode.turns)
        rewards = [
            method.group_weight * reward + method.verdict_weight * verdict
            for reward, verdict in zip(episode.rewards(), verdicts, strict=True)
        ]
        for turn, advantages in zip(episode.turns, _advantages(episode.turns, rewards, method), strict=True):
            turn.token_advantages = advantages
            turn.value_targets = [one + value for one, value in zip(advantages, turn.values, strict=True)]
            if method.credit is Credit.turn_wise_gae:  # only a turn's last value is ever read
                turn.value_targets = [*[None] * (len(advantages) - 1), turn.value_targets[-1]]
    _whiten([turn for episode in episodes for turn in episode.turns if turn.skipped is None])


def gae(rewards: Sequence[float], values: Sequence[float], discount: float, lambda_: float) -> list[float]:
    """Nothing follows the last step."""
    advantages, advantage, next_value = [], 0.0, 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        advantage = reward + discount * next_value - value + discount * lambda_ * advantage
        advantages.append(advantage)
        next_value = value
    return advantages[::-1]


def critic_metrics(turns: Sequence[Turn]) -> Metrics:
    """From before the update, so the critic has not seen these returns."""
    trained = (
        pair for turn in turns for pair in zip(turn.value_targets, turn.values, strict=False) if not turn.skipped
    )
    if not (pairs := [(target, value) for target, value in trained if target is not None]):
        return {}
    errors, spread = [target - value for target, value in pairs], pvariance(target for target, _ in pairs)
    metrics = {"critic/loss": fmean(error**2 for error in errors) / 2, "critic/value": fmean(one for _, one in pairs)}
    return metrics | ({"critic/explained_variance": 1 - pvariance(errors) / spread} if spread > 1e-12 else {})


def _advantages(turns: Sequence[Turn], rewards: Sequence[float], method: MethodConfig) -> list[list[float]]:
    def at_end(reward: float, turn: Turn) -> list[float]:
        return [0.0] * (len(turn.values) - 1) + [reward]

    by_token = method.token_discount, method.gae_lambda
    if method.credit is Credit.masked_gae:
        token_rewards = [one for pair in zip(rewards, turns, strict=True) for one in at_end(*pair)]
        joined = iter(gae(token_rewards, [value for turn in turns for value in turn.values], *by_token))
        return [list(islice(joined, len(turn.values))) for turn in turns]
    by_turn = gae(rewards, [turn.values[-1] for turn in turns], method.discount, method.gae_lambda)
    if method.credit is Credit.turn_wise_gae:
        return [[advantage] * len(turn.values) for advantage, turn in zip(by_turn, turns, strict=True)]
    return [
        gae(at_end(advantage + turn.values[-1], turn), turn.values, *by_token)
        for advantage, turn in zip(by_turn, turns, strict=True)
    ]


def _whiten(turns: Sequence[Turn]) -> None:
    """By the positions that have a target. One alone stays as it is."""
    pairs = (pair for turn in turns for pair in zip(turn.token_advantages, turn.value_targets, strict=True))
    counted = [advantage for advantage, target in pairs if target is not None]
    centre, scale = (fmean(counted), math.sqrt(variance(counted) + 1e-8)) if len(counted) > 1 else (0.0, 1.0)
    for turn in turns:
        turn.token_advantages = [(advantage - centre) / scale for advantage in turn.token_advantages]
        turn.advantage = fmean(turn.token_advantages)

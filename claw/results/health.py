"""Detects a run that goes on without learning, and explains why."""

import logging
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from claw.records import Episode

log = logging.getLogger(__name__)

WINDOW = 5  # steps
MIN_FAILED_EPISODES = 20  # episodes. Fewer failures in a row may be bad luck
MAX_LOGPROB_GAP = {"float32": 1e-3, "bfloat16": 0.1}


def diagnose(history: Sequence[dict[str, Any]], index: int, dtype: str, ignore_eos: bool) -> dict[str, str]:
    """Returns the problems of the last few steps up to `history[index]`, by name. `history[0]` is step 0."""
    recent, findings = history[max(1, index + 1 - WINDOW) : index + 1], {}

    def mean(key: str, rows: Sequence[dict[str, Any]] = recent) -> float:
        return fmean([row[key] for row in rows if key in row] or [0.0])

    for key, count in history[index].items():
        if key.startswith(("rollout/failed/", "eval/failed/")):
            kind, _, cause = key.split("/")
            findings[key] = f"{count} of {history[index][f'{kind}/episodes']} {kind} episodes failed with {cause}."
    if history[index].get("turns/skipped/context_overflow") and "rollout/episodes" not in history[index]:
        findings["too_long"] = "Some demonstrations are too long, and are skipped. Raise model.context_tokens."
    if not any("rollout/success" in row or "rollout/unchecked" in row for row in recent):
        return findings
    struggling = mean("rollout/success") < 0.9
    if struggling and not any(mean(f"signal/{case}") for case in ("both", "hint_only", "rl_only")):
        remedy = "Outcomes must differ within a group, or turns need verdicts or hints that the method uses."
        findings["no_signal"] = f"No group has a signal, so nothing is being learned. {remedy}"
    if (gap := mean("train/logprob_gap")) > MAX_LOGPROB_GAP[dtype]:
        remedy = "Check that the engine has the same model and dtype."
        findings["gap"] = f"Sampler and learner differ by {gap:.2g} in log-prob. {remedy}"
    if (truncated := mean("rollout/truncated_share")) > 0.5 and not ignore_eos:
        remedy = "Raise sampling.max_tokens, or the client's own limit if it sets one."
        findings["truncation"] = f"{truncated:.0%} of replies are cut off. {remedy}"
    if struggling and mean("rollout/entropy") < 0.05 * mean("rollout/entropy", history[1:2]):
        problem = "Entropy has collapsed before the task is solved, so the policy no longer explores."
        findings["collapse"] = f"{problem} Lower train.lr, or raise method.entropy_weight."
    return findings


def all_episodes_failed(history: Sequence[dict[str, Any]]) -> bool:
    """Checks whether every episode of the last few steps failed to get a score."""
    recent = [row for row in history[-WINDOW:] if "rollout/episodes" in row]
    enough = len(recent) == WINDOW and sum(row["rollout/episodes"] for row in recent) >= MIN_FAILED_EPISODES
    return enough and scored_nothing(recent)


def scored_nothing(history: Sequence[dict[str, Any]]) -> bool:
    """Whether these steps played episodes, and none got a score."""

    def lost(row: dict[str, Any]) -> bool:
        unjudged = 2 * row.get("turns/skipped/judge_failed", 0) > row["turns/received"] and not row["turns/trained"]
        return "rollout/outcome" not in row or unjudged

    played = [row for row in history if "rollout/episodes" in row]
    return bool(played) and all(map(lost, played))


class FailureWarnings:
    """Warns once about each cause of failure, including for episodes that never reach a training step."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def __call__(self, episodes: Iterable[Episode]) -> None:
        for failure in (episode.failure for episode in episodes):
            if failure and failure.cause not in self._seen:
                self._seen.add(failure.cause)
                log.warning("An episode failed with %s, and is not trained on. %s", failure.cause, failure.detail)

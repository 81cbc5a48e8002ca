"""Detects a run that goes on without learning, and explains why."""

import logging
import math
from collections.abc import Iterable, Sequence
from statistics import fmean, mode

from claw.records import Episode
from claw.results.display import exchange
from claw.results.files import Row
from claw.results.scores import LOSS, best_step, merit_key, merits_of

log = logging.getLogger(__name__)

WINDOW = 5  # steps
MIN_FAILED_EPISODES = 20  # fewer failures in a row may be bad luck
MAX_LOGPROB_GAP = {"float32": 1e-3, "bfloat16": 0.1}
SOLVED_KEYS = "memory/solved", "rollout/success", "validation/success", "eval/success"
IMITATION_PATIENCE = 20  # steps, after which imitation should have solved something
CLEAR_FALL = 0.05  # as a share of the tasks, or of the best outcome or loss


def diagnose(history: Sequence[Row], index: int, dtype: str, ignore_eos: bool) -> dict[str, str]:
    """Returns the problems of the last few steps up to `history[index]`, by name. `history[0]` is step 0."""
    last, recent = history[index], history[max(1, index + 1 - WINDOW) : index + 1]
    findings = {}

    def mean(key: str, rows: Sequence[Row] = recent) -> float:
        return fmean([row[key] for row in rows if key in row] or [0.0])

    for key, count in last.items():
        if key.startswith(("rollout/failed/", "eval/failed/")):
            kind, _, cause = key.split("/")
            findings[key] = f"{count} of {last[f'{kind}/episodes']} {kind} episodes failed with {cause}."
    if last.get("turns/skipped/context_overflow") and "rollout/episodes" not in last:
        findings["too_long"] = "Some demonstrations are too long, and are skipped. Raise model.context_tokens."
    truncated = 0 if ignore_eos else mean("rollout/truncated_share")
    if index >= WINDOW and _solves_nothing(history, recent, index):
        findings["unsolved"] = f"Nothing has been solved for {WINDOW} steps. {_remedy_for_unsolved(last, truncated)}"
    if not any("rollout/success" in row or "rollout/unchecked" in row for row in recent):
        return findings
    struggling = mean("rollout/success") < 0.9
    if struggling and not any(mean(f"signal/{case}") for case in ("both", "hint_only", "rl_only", "imitated")):
        remedy = "Outcomes must differ within a group, or turns need verdicts or hints that the method uses."
        findings["no_signal"] = f"No group has a signal, so nothing is being learned. {remedy}"
    gap = mean("train/logprob_gap")
    if gap > MAX_LOGPROB_GAP[dtype]:
        remedy = "Check that the engine has the same model and dtype."
        findings["gap"] = f"Sampler and learner differ by {gap:.2g} in log-prob. {remedy}"
    if truncated > 0.5:
        remedy = "Raise sampling.max_tokens, or the client's own limit if it sets one."
        findings["truncation"] = f"{truncated:.0%} of replies are cut off. {remedy}"
    searches = "memory/solved" in last  # expert iteration explores by its temperature and its examples
    if struggling and not searches and mean("rollout/entropy") < 0.05 * mean("rollout/entropy", history[1:2]):
        problem = "Entropy has collapsed before the task is solved, so the policy no longer explores."
        findings["collapse"] = f"{problem} Lower train.lr, or raise method.entropy_weight."
    return findings


def _solves_nothing(history: Sequence[Row], recent: Sequence[Row], index: int) -> bool:
    if not any("eval/success" in row for row in history[:2]):  # a chat has no tasks to solve
        return False
    scores = [row[key] for row in recent for key in SOLVED_KEYS if key in row]
    if not scores or any(scores):
        return False
    if "rollout/episodes" not in recent[-1]:  # SFT plays none
        return index >= IMITATION_PATIENCE
    # A reward need not know of success, and a run whose outcome rises is on its way.
    outcomes = [row["rollout/outcome"] for row in recent if "rollout/outcome" in row]
    if not outcomes or fmean(outcomes) > history[1].get("rollout/outcome", math.inf):
        return False
    return sum(row.get("rollout/episodes", 0) for row in recent) >= MIN_FAILED_EPISODES


def _remedy_for_unsolved(row: Row, truncated_share: float) -> str:
    if truncated_share > 0.5:
        return "Most replies are cut off: raise sampling.max_tokens, or ask for shorter ones."
    if "rollout/episodes" in row:
        remedy = "imitate right replies first (method=sft), offer env.choices, add easier tasks or take a larger model"
        return f"If the replies look right, mend the check or ask for its form. If they do not, {remedy}."
    free_text = f"Free text seldom equals its reference, so go by {LOSS} for that."
    return f"{free_text} Other replies that look right need another check. If they look wrong, train for longer."


def typical_reply(episodes: Iterable[Episode]) -> str:
    """The commonest that the policy gave, since a run that is stuck often repeats one."""
    played = [episode for episode in episodes if episode.turns and not episode.turns[0].demonstrated]
    if not played:
        return ""
    replies = [episode.turns[-1].reply for episode in played]
    commonest = mode(replies)
    return f"{replies.count(commonest)} of {len(played)} end like this. {exchange(played[replies.index(commonest)])}"


def checkpoint_advice(history: Sequence[Row]) -> str | None:
    """For a run that ends below its best by more than the noise of its few tasks."""
    merits, last = merits_of(history), history[-1]
    best = best_step(merits)
    if best is None:
        return None
    top, final = merits[best], merits[max(merits)]
    kind, _, measure = merit_key(history).partition("/")
    if measure == "success":
        variance = (top * (1 - top) + final * (1 - final)) / last.get(f"{kind}/episodes", math.inf)
        margin = max(CLEAR_FALL, math.sqrt(abs(variance)))
    else:
        margin = CLEAR_FALL * abs(top)
    if top - final <= margin:
        return None
    name = f"Validation {measure}" if kind == "validation" else measure.capitalize()
    sign = -1 if measure == "loss" else 1
    fall = f"{name} was {sign * top:.2f} at step {best}, and ended at {sign * final:.2f}."
    if best == 0:
        return f"{fall} Training did harm: checkpoint=best has the weights from before it. Try a lower train.lr."
    return f"{fall} Use that checkpoint: give checkpoint=best to claw eval and claw export."


def all_episodes_failed(history: Sequence[Row]) -> bool:
    """Checks whether every episode of the last few steps failed to get a score."""
    recent = [row for row in history[-WINDOW:] if "rollout/episodes" in row]
    enough = len(recent) == WINDOW and sum(row["rollout/episodes"] for row in recent) >= MIN_FAILED_EPISODES
    return enough and scored_nothing(recent)


def scored_nothing(history: Sequence[Row]) -> bool:
    """Whether these steps played episodes, and none got a score."""

    def lost(row: Row) -> bool:
        unjudged = 2 * row.get("turns/skipped/judge_failed", 0) > row["turns/received"] and not row["turns/trained"]
        return unjudged or "rollout/outcome" not in row

    played = [row for row in history if "rollout/episodes" in row]
    return bool(played) and all(map(lost, played))


class FailureWarnings:
    """Warns once about each cause of failure, including for episodes that never reach a training step."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def __call__(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            failure = episode.failure
            if failure and failure.cause not in self._seen:
                self._seen.add(failure.cause)
                log.warning("An episode failed with %s, and is not trained on. %s", failure.cause, failure.detail)

"""Converts episodes to rows of episodes.jsonl, and to the metrics that are logged."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean

from claw.records import Episode, Group, Metrics, Turn, episodes_of, turns_of
from claw.results.files import Row
from claw.results.labels import Labels, label_fields
from claw.templates import Template

EPISODE_FIELDS = "task", "ending", "success", "outcome", "held_out", "measures"
TURN_FIELDS = (
    *("messages", "reply", "message", "board", "next_state", "next_role", "next_board"),
    *("reward", "verdict", "votes", "hint", "advantage", "pull"),
)
# These are written only where they are set.
RARE_EPISODE_FIELDS = "env", "explores"
RARE_FIELDS = "prefill", "choices", "tools", "demonstrated", "shows"


def episode_rows(groups: Sequence[Group], step: int, kind: str, template: Template) -> list[Row]:
    return [
        {"step": step, "kind": kind, "group": index} | _episode_row(episode, kind, template)
        for index, group in enumerate(groups)
        for episode in group.episodes
    ]


def _episode_row(episode: Episode, kind: str, template: Template) -> Row:
    row = _fields(episode, EPISODE_FIELDS, RARE_EPISODE_FIELDS) | label_fields(episode)
    row["policy_version"] = episode.turns[0].completion.version if episode.turns else None
    row["failure"] = episode.failure and asdict(episode.failure)
    if episode.reference is not None:
        row["reference"] = str(episode.reference)
    row["turns"] = [_turn_row(turn, kind, template) for turn in episode.turns]
    return row


def _fields(record: Episode | Turn, usual: Sequence[str], rare: Sequence[str]) -> Row:
    return {name: getattr(record, name) for name in (*usual, *rare) if name in usual or getattr(record, name)}


def _turn_row(turn: Turn, kind: str, template: Template) -> Row:
    row = _fields(turn, TURN_FIELDS, RARE_FIELDS)
    if turn.critic.values:
        row["values"] = turn.critic.values
    if turn.critic.advantages:
        row["token_advantages"] = turn.critic.advantages
    if turn.feedback.screenshot:
        row |= {"screenshot": turn.feedback.screenshot, "click": turn.feedback.click}
    return row | {
        "skipped": turn.skipped if kind == "train" else "evaluation",
        "prompt_tokens": len(turn.prompt.ids),
        "ids": turn.completion.ids,
        "tokens": [template.tokenizer.decode([token]) for token in turn.completion.ids],
        "logprobs": turn.completion.logprobs,
        "stop_reason": turn.completion.stop_reason,
    }


def lag_metrics(groups: Sequence[Group], step: int) -> Metrics:
    lags = [turn.lag(step) for turn in turns_of(groups) if turn.skipped is None and not turn.rehearsed]
    return {"rollout/lag": fmean(lags), "rollout/max_lag": max(lags)} if lags else {}


def rollout_metrics(groups: Sequence[Group]) -> Metrics:
    turns = list(turns_of(groups))
    fates = Counter(f"turns/skipped/{turn.skipped}" if turn.skipped else "turns/trained" for turn in turns)
    counts: Metrics = {"turns/received": len(turns), "turns/trained": 0, **fates}
    if any(turn.demonstrated for turn in turns):  # they say nothing about the policy
        return counts
    means = {
        "rollout/flat_groups_share": [group.flat for group in groups],
        "rollout/verdict": [turn.verdict for turn in turns if turn.verdict is not None],
        "rollout/entropy": [-logprob for turn in turns for logprob in turn.completion.logprobs],
        "rollout/reply_tokens": [len(turn.completion.ids) for turn in turns],
        "rollout/truncated_share": [turn.completion.stop_reason == "length" for turn in turns],
    }
    return episode_metrics(groups, "rollout") | _means(means) | counts


def episode_metrics(groups: Sequence[Group], prefix: str) -> Metrics:
    """Of all the groups, and of those of each part of a mix."""
    metrics = _episode_metrics(groups, prefix)
    for name, some in by_env(groups).items():
        metrics |= _episode_metrics(some, f"{prefix}/env/{name}")
    return metrics


def _episode_metrics(groups: Sequence[Group], prefix: str) -> Metrics:
    """A failed episode stays in the denominator of success, and out of the mean outcome."""
    episodes = list(episodes_of(groups))
    is_measured = measures_success(episodes)
    means = {
        f"{prefix}/success": [episode.success for episode in episodes if is_measured],
        f"{prefix}/outcome": [episode.outcome for episode in episodes if episode.outcome is not None],
        f"{prefix}/turns": [len(episode.turns) for episode in episodes],
    }
    failures = Counter(f"{prefix}/failed/{episode.failure.cause}" for episode in episodes if episode.failure)
    measures = {f"{prefix}/measure/{name}": value for name, value in mean_measures(episodes).items()}
    metrics = _means(means) | {f"{prefix}/episodes": len(episodes)} | failures | measures
    labels = Labels.of(episodes)
    if labels:
        metrics |= {f"{prefix}/macro_f1": labels.macro_f1, f"{prefix}/invented_labels": labels.invented.total()}
    tries = len(groups[0].episodes) if groups else 0
    if not is_measured:
        metrics[f"{prefix}/unchecked"] = 1
    elif prefix == "eval" and tries > 1:
        metrics[f"eval/pass@{tries}"] = fmean(any(one.success for one in group.episodes) for group in groups)
    return metrics


def measures_success(episodes: Sequence[Episode]) -> bool:
    """Whether anything said if these episodes were solved. One that broke off was never asked."""
    played = [episode for episode in episodes if episode.turns]
    ended = [episode for episode in played if not episode.failure] or played
    return not ended or any(episode.success or episode.turns[-1].feedback.checked for episode in ended)


def by_env(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """The groups of each part of a mix. Any other run has no parts."""
    names = dict.fromkeys(episode.env for episode in episodes_of(groups) if episode.env)
    return {name: [group for group in groups if group.episodes[0].env == name] for name in names}


def mean_measures(episodes: Sequence[Episode]) -> Metrics:
    names = dict.fromkeys(name for episode in episodes for name in episode.measures)
    return _means({name: [e.measures[name] for e in episodes if name in e.measures] for name in names})


def _means(series: Row) -> Metrics:
    return {name: fmean(values) for name, values in series.items() if values}

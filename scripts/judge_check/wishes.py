"""Scores the judge on labelled messages that may state a standing wish, or fits its head to them."""

from collections.abc import Sequence
from typing import Any

import torch
from safetensors.torch import save_file

from claw.results.console import say
from claw.rewards.judge.wishes import NONE
from claw.rewards.scorer import Remark
from judge_check.cases import Rows
from judge_check.regression import cross_validated, regress


def check(judge: Any, rows: Rows) -> tuple[float, float]:
    wishes = judge.find_wishes(_remarks(rows))
    edits = [wish for row, wish in zip(rows, wishes, strict=True) if row.get("edit")]
    say(f"Edits of one piece of work that became lessons: {sum(map(bool, edits))} of {len(edits)}.")
    return report(judge.wish_reader, rows, [wish.topic if wish else NONE for wish in wishes])


def fit(judge: Any, rows: Rows, target: str) -> None:
    """Reports by cross-validation, and saves the head that is fitted to all the cases."""
    reader = judge.wish_reader
    states = torch.stack(reader.states(_remarks(rows))).float().cpu()
    classes = torch.tensor([reader.labels.index(row["label"]) for row in rows])
    report(reader, rows, list(map(reader.label, cross_validated(states, classes, len(reader.labels)).tolist())))
    save_file(regress(states, classes, len(reader.labels)), target, reader.identity)


def report(reader: Any, rows: Rows, said: Sequence[str]) -> tuple[float, float]:
    """The share of wishes that it catches, and of its lessons that are wrongly made."""
    pairs = [(reader.topics.get(row["label"]), reader.topics.get(one)) for row, one in zip(rows, said, strict=True)]
    wishes, made = (sum(pair[side] is not None for pair in pairs) for side in (0, 1))
    caught = [wanted is found for wanted, found in pairs if wanted and found]
    say(f"Wishes caught: {len(caught)} of {wishes}, and {sum(caught)} of those with the right topic.")
    say(f"Lessons wrongly made: {made - len(caught)} of {made}, from {len(rows) - wishes} messages with no wish.")
    return len(caught) / wishes, (made - len(caught)) / max(made, 1)


def _remarks(rows: Rows) -> list[Remark]:
    return [Remark(row["next_state"], row.get("request", "")) for row in rows]

"""Scores the judge on labelled next states, or fits its head to them.

usage: scripts/check-judge test|follow-ups|CASES.jsonl [KEY=VALUE...]
       scripts/check-judge fit HEAD.safetensors [CASES.jsonl...] [KEY=VALUE...]

`follow-ups` are the test cases, each after a complaint.
Begin with the word `wishes` for the head that finds standing wishes.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from safetensors.torch import save_file

from claw.commands.exits import as_command
from claw.components import Components
from claw.config.compose import compose
from claw.results.console import say, show_table
from claw.rewards.judge.prompts import Case, Judgement
from judge_check import wishes
from judge_check.cases import Rows, read_rows, to_score
from judge_check.regression import cross_validated, regress

LABELS = {1: "good", 0: "neutral", -1: "bad"}


def split(rows: Rows) -> tuple[list[Case], list[str]]:
    return [Case(*(row[name] for name in Case._fields)) for row in rows], [row["label"] for row in rows]


@contextmanager
def judging(overrides: list[str]) -> Iterator[Any]:
    with ExitStack() as stack:
        yield Components(compose(["env=chat", *overrides]), stack).scorer


def check(name: str, overrides: list[str], first: int | None = None) -> tuple[float, float]:
    cases, labels = split(to_score(name))
    with judging(overrides) as judge:
        judgements = judge.judge(cases[:first])
    return report(
        labels[:first], [LABELS[one.verdict] if isinstance(one, Judgement) else "failed" for one in judgements]
    )


def report(labels: list[str], said: list[str]) -> tuple[float, float]:
    """The share of good and bad that it gets right, and of topic changes that it leaves neutral."""
    counts, totals = Counter(zip(labels, said, strict=True)), Counter(labels)
    columns = [*LABELS.values(), "failed"]
    table = [[label, *(counts[label, column] for column in columns)] for label in LABELS.values()]
    show_table("What the judge said", ["label", *columns], table)
    right = (counts["good", "good"] + counts["bad", "bad"]) / (totals["good"] + totals["bad"])
    neutral = counts["neutral", "neutral"] / totals["neutral"]
    say(f"Good and bad right: {right:.0%}. Changes of topic left neutral: {neutral:.0%}.")
    return right, neutral


def fit(target: str, files: list[str], overrides: list[str]) -> None:
    """Reports by cross-validation, and saves the head that is fitted to all the cases."""
    cases, labels = split(read_rows("development", *files))
    with judging(overrides) as judge:
        states, identity = torch.stack(judge.reader.states(cases)).float().cpu(), judge.reader.identity
    names = [LABELS[verdict] for verdict in judge.labels.verdicts.values()]
    classes = torch.tensor(list(map(names.index, labels)))
    chances = cross_validated(states, classes, len(names))
    report(labels, [names[row.argmax()] if row.max() >= judge.labels.min_probability else "neutral" for row in chances])
    save_file(regress(states, classes, len(names)), target, identity)


if __name__ == "__main__":
    settings, words = ([word for word in sys.argv[1:] if ("=" in word) == wanted] for wanted in (True, False))
    with as_command():
        match words:
            case ["wishes", "fit", target, *files]:
                with judging(settings) as judge:
                    wishes.fit(judge, read_rows("wishes_development", *files), target)
            case ["wishes", name] if name in ("test", "follow-ups") or name.endswith(".jsonl"):
                with judging(settings) as judge:
                    wishes.check(judge, to_score(name, "wishes_test"))
            case ["fit", target, *files]:
                fit(target, files, settings)
            case [name] if name in ("test", "follow-ups") or name.endswith(".jsonl"):
                check(name, settings)
            case _:
                sys.exit(__doc__)

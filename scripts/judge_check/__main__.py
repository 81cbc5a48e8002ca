"""Scores the judge on labelled next states, or fits its head to them.

usage: scripts/check-judge test|CASES.jsonl [KEY=VALUE...]
       scripts/check-judge fit HEAD.safetensors [CASES.jsonl...] [KEY=VALUE...]
"""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from claw.commands.exits import as_command
from claw.components import Components
from claw.config.compose import compose
from claw.results.console import say, show_table
from claw.rewards.judge.prompts import Case, Judgement

LABELS = {1: "good", 0: "neutral", -1: "bad"}
FOLDS, PENALTY = 5, 0.01


def read(*names: str) -> tuple[list[Case], list[str]]:
    paths = [Path(name) if name.endswith(".jsonl") else Path(__file__).with_name(f"{name}.jsonl") for name in names]
    rows = [json.loads(line) for path in paths for line in path.read_text(encoding="utf-8").splitlines()]
    return [Case(*(row[name] for name in Case._fields)) for row in rows], [row["label"] for row in rows]


@contextmanager
def judging(overrides: list[str]) -> Iterator[Any]:
    with ExitStack() as stack:
        yield Components(compose(["env=chat", *overrides]), stack).scorer


def check(name: str, overrides: list[str], first: int | None = None) -> tuple[float, float]:
    cases, labels = read(name)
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
    cases, labels = read("development", *files)
    with judging(overrides) as judge:
        states, identity = torch.stack(judge.reader.states(cases)).float().cpu(), judge.reader.identity
    names = [LABELS[verdict] for verdict in judge.labels.verdicts.values()]
    classes, fold = torch.tensor(list(map(names.index, labels))), torch.arange(len(cases)) % FOLDS
    chances = torch.zeros(len(cases), len(names))
    for held in (fold == number for number in range(FOLDS)):
        head = regress(states[~held], classes[~held], len(names))
        chances[held] = torch.nn.functional.linear(states[held], *head).softmax(1)
    report(labels, [names[row.argmax()] if row.max() >= judge.labels.min_probability else "neutral" for row in chances])
    save_file(dict(zip(("weight", "bias"), regress(states, classes, len(names)), strict=True)), target, identity)


def regress(states: torch.Tensor, classes: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Logistic regression on the standardised states, given back for the raw ones."""
    centre, scale = states.mean(0), states.std(0)
    weight, bias = torch.zeros(count, len(centre), requires_grad=True), torch.zeros(count, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        logits = torch.nn.functional.linear((states - centre) / scale, weight, bias)
        value = torch.nn.functional.cross_entropy(logits, classes) + PENALTY * weight.square().sum()
        value.backward()
        return value

    optimizer.step(loss)
    return (weight / scale).detach(), (bias - weight / scale @ centre).detach()


if __name__ == "__main__":
    settings, words = ([word for word in sys.argv[1:] if ("=" in word) == wanted] for wanted in (True, False))
    with as_command():
        match words:
            case ["fit", target, *files]:
                fit(target, files, settings)
            case [name] if name == "test" or name.endswith(".jsonl"):
                check(name, settings)
            case _:
                sys.exit(__doc__)

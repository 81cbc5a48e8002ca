"""Scores the judge on labelled next states. usage: scripts/check-judge development|test [KEY=VALUE...]"""

import json
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from claw.config.compose import compose
from claw.exits import as_command
from claw.rewards.cases import Case, Ruling
from claw.rewards.judge import Judge
from claw.sources.stage import Stage
from claw.tracking.console import say, show_table

LABELS = {1: "good", 0: "neutral", -1: "bad"}


def check(split: str, overrides: list[str], first: int | None = None) -> tuple[float, float]:
    """The share of good and bad that it gets right, and of topic changes that it leaves neutral."""
    rows = list(map(json.loads, Path(__file__).with_name(f"{split}.jsonl").read_text(encoding="utf-8").splitlines()))
    rows = rows[:first]
    with ExitStack() as stack:
        judge = Stage(compose(["env=chat", *overrides]), Path, stack).scorer
        assert isinstance(judge, Judge)
        rulings = judge.rule([Case(*(row[name] for name in Case._fields)) for row in rows])
    said = [LABELS[ruling.verdict] if isinstance(ruling, Ruling) else "failed" for ruling in rulings]
    counts, totals = Counter(zip((row["label"] for row in rows), said, strict=True)), Counter(r["label"] for r in rows)
    columns = [*LABELS.values(), "failed"]
    table = [[label, *(counts[label, column] for column in columns)] for label in LABELS.values()]
    show_table("What the judge said", ["label", *columns], table)
    right = (counts["good", "good"] + counts["bad", "bad"]) / (totals["good"] + totals["bad"])
    return right, counts["neutral", "neutral"] / totals["neutral"]


if __name__ == "__main__":
    if sys.argv[1:2] not in (["development"], ["test"]):
        sys.exit(__doc__)
    with as_command():
        right, neutral = check(sys.argv[1], sys.argv[2:])
    say(f"Good and bad right: {right:.0%}. Changes of topic left neutral: {neutral:.0%}.")

"""Reads the labelled cases."""

import json
import random
from pathlib import Path
from typing import Any

Rows = list[dict[str, Any]]

NO_COMPLAINT = "good", "neutral", "none"


def read_rows(*names: str) -> Rows:
    paths = [Path(name) if name.endswith(".jsonl") else Path(__file__).with_name(f"{name}.jsonl") for name in names]
    return [json.loads(line) for path in paths for line in path.read_text(encoding="utf-8").splitlines()]


def to_score(name: str, test_file: str = "test") -> Rows:
    if name == "follow-ups":
        return after_complaints(read_rows(test_file))
    return read_rows(test_file if name == "test" else name)


def after_complaints(rows: Rows) -> Rows:
    """Gives the cases a complaint as their request, as in a conversation's third message. An edit keeps its own."""
    rng = random.Random(0)
    said = [row for row in rows if row.get("role", "user") == "user" and not row.get("edit")]
    complaints = [row["next_state"] for row in said if row["label"] not in NO_COMPLAINT]
    return [row | {"request": rng.choice(complaints)} if row in said else row for row in rows]

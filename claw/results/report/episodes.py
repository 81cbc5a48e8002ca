"""Samples the episodes for the report page. A large run is thinned evenly, so that the page opens quickly."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from claw.results.report.runs import Run

PAGE_BYTES = 12 * 2**20
EPISODE_KEYS = ("step", "kind", "task", "ending", "success", "outcome", "failure")
TURN_KEYS = "reply", "board", "next_board", "next_state", "reward", "verdict", "hint", "advantage", "skipped", "tokens"


def sample(runs: Sequence[Run]) -> list[dict[str, Any]]:
    return [_of_run(run, PAGE_BYTES // len(runs)) for run in runs]


def _of_run(run: Run, budget: int) -> dict[str, Any]:
    file, total = run.folder.episodes_file, 0
    episodes: list[dict[str, Any]] = []
    if file.exists():
        stride = math.ceil(file.stat().st_size / budget) | 1  # odd, so that it does not line up with the group size
        with file.open("rb") as lines:
            for total, line in enumerate(lines, 1):
                if (total - 1) % stride == 0:
                    episodes += _slim(line)
    return {"name": run.name, "total": total, "episodes": episodes}


def _slim(line: bytes) -> Iterator[dict[str, Any]]:
    with suppress(ValueError):  # a line that a crash cut short
        episode = json.loads(line)
        turns = [
            {key: turn[key] for key in TURN_KEYS}
            | {"seen": turn["messages"][-1]["content"]}
            | {key: turn[key] and [round(value, 3) for value in turn[key]] for key in ("pull", "logprobs")}
            for turn in episode["turns"]
        ]
        yield {key: episode[key] for key in EPISODE_KEYS} | {"turns": turns}

"""Writes a self-contained report.html, and its figure and numbers as separate files beside it."""

import base64
import io
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from claw.errors import ClawError
from claw.pictures import MARK
from claw.results.files import atomic_write
from claw.results.report import tables
from claw.results.report.figure import draw
from claw.results.report.runs import Arm, Run, find_runs, sort_into_arms

PAGE_BYTES = 12 * 2**20
THUMBNAIL_PIXELS = 256
EPISODE_KEYS = ("step", "kind", "task", "ending", "success", "outcome", "failure")
TURN_KEYS = "reply", "board", "next_board", "next_state", "reward", "verdict", "hint", "advantage", "skipped", "tokens"


def write_report(folders: Sequence[Path], failed_jobs: Mapping[str, str] | None = None) -> list[Arm]:
    """Reports on the runs in all the folders, and writes the report into the first."""
    runs, target = find_runs(folders), folders[0]
    arms = sort_into_arms(runs)
    figure = draw(arms)
    figure.savefig(target / "report.png", dpi=160)
    figure.savefig(target / "report.pdf")
    tables.write_csv(tables.per_run(arms), target / "report.csv")
    tables.write_csv(tables.curves(arms), target / "curves.csv")

    shown = [tables.scores(arms), tables.parts(arms), tables.differences(arms), tables.unfinished(arms, failed_jobs)]
    shown += [tables.settings(arms), tables.per_run(arms)]
    assets = Environment(loader=PackageLoader("claw.results.report", "assets"), autoescape=True)
    page = assets.get_template("page.html").render(
        title=target.resolve().name,
        picture=base64.b64encode((target / "report.png").read_bytes()).decode(),
        tables=[table for table in shown if table.rows],
        health=tables.health(arms),
        runs=sample_episodes(runs),
    )
    files = (run.folder.episodes_file for run in runs)
    private = any(file.exists() and not file.stat().st_mode & 0o077 for file in files)  # as a chat's episodes are
    with atomic_write(target / "report.html") as draft:
        draft.touch(0o600 if private else 0o666)
        draft.write_text(page, encoding="utf-8")
    return arms


def sample_episodes(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Returns the episodes for the page. A large run is thinned evenly, so that the page opens quickly."""
    return [_sample_run(run, PAGE_BYTES // len(runs)) for run in runs]


def _sample_run(run: Run, budget: int) -> dict[str, Any]:
    file, total = run.folder.episodes_file, 0
    episodes: list[dict[str, Any]] = []
    if file.exists():
        stride = math.ceil(file.stat().st_size / budget) | 1  # odd, so that it does not line up with the group size
        with file.open("rb") as lines:
            for total, line in enumerate(lines, 1):
                if (total - 1) % stride == 0:
                    episodes += _slim(line)
    return {"name": run.name, "total": total, "episodes": episodes, "pictures": _thumbnails(run, episodes, budget)}


def _thumbnails(run: Run, episodes: Sequence[dict[str, Any]], budget: int) -> dict[str, str]:
    """Data URLs by their marks. The newest episodes come first, in case not all fit."""
    texts = (turn[key] or "" for one in reversed(episodes) for turn in one["turns"] for key in ("seen", "next_state"))
    urls = {}
    for mark in dict.fromkeys(mark for text in texts for mark in MARK.findall(text)):
        with suppress(ClawError):  # a mark that somebody typed, or a deleted picture
            image, file = run.folder.pictures.load(mark).image(), io.BytesIO()
            image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
            image.save(file, "WEBP")
            urls[mark] = f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
            if (budget := budget - len(urls[mark])) < 0:
                break
    return urls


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

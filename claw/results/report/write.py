"""Writes a self-contained report.html, and its figure and numbers as separate files beside it."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from claw.errors import ClawError
from claw.pictures import MARK
from claw.results.ownership import REPORT, refuse_foreign, write_own
from claw.results.report import tables
from claw.results.report.figure import draw
from claw.results.report.runs import Arm, Run, find_runs, sort_into_arms

PAGE_BYTES = 12 * 2**20
THUMBNAIL_PIXELS = 256
EPISODE_KEYS = ("step", "kind", "task", "ending", "success", "outcome", "failure")
TURN_KEYS = "reply", "board", "next_board", "next_state", "reward", "verdict", "hint", "advantage", "skipped", "tokens"
TOKEN_KEYS = "pull", "logprobs", "token_advantages"
SIGNALS = {"advantage": "rl_weight", "pull": "opd_weight"}  # what tokens can be coloured by, if the method used it
BOARD_KEYS = {
    "sokoban": "# wall, _ floor, P you, X box, O target, √ box on a target, S you on a target",
    "frozenlake": "_ ice, O hole, G goal, P you, X you in a hole, √ you on the goal",
}


def write_report(folders: Sequence[Path], failed_jobs: Mapping[str, str] | None = None) -> list[Arm]:
    """Reports on the runs in all the folders, and writes the report into the first."""
    runs, target = find_runs(folders), folders[0]
    refuse_foreign(target, REPORT)
    arms = sort_into_arms(runs)
    figure = draw(arms)
    with write_own(target / "report.png") as draft:
        figure.savefig(draft, format="png", dpi=160)
    with write_own(target / "report.pdf") as draft:
        figure.savefig(draft, format="pdf")
    for name, table in (("report.csv", tables.per_run(arms)), ("curves.csv", tables.curves(arms))):
        with write_own(target / name) as draft:
            tables.write_csv(table, draft)

    shown = [tables.scores(arms), tables.parts(arms), tables.differences(arms), tables.unfinished(arms, failed_jobs)]
    shown += [tables.settings(arms), tables.per_run(arms)]
    assets = Environment(loader=PackageLoader("claw.results.report", "assets"), autoescape=True)
    page = assets.get_template("page.html").render(
        title=target.resolve().name,
        subjects=dict.fromkeys(
            f"env={run.task(with_folders=False)}, with {run.config['model']['path']}" for run in runs
        ),
        picture=base64.b64encode((target / "report.png").read_bytes()).decode(),
        tables=[table for table in shown if table.rows],
        health=tables.health(arms),
        runs=sample_episodes(runs),
    )
    files = (run.folder.episodes_file for run in runs)
    private = any(file.exists() and not file.stat().st_mode & 0o077 for file in files)  # as a chat's episodes are
    with write_own(target / "report.html") as draft:
        draft.touch(0o600 if private else 0o666)
        draft.write_text(page, encoding="utf-8")
    return arms


def sample_episodes(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Returns the episodes for the page. A large run is thinned evenly, so that the page opens quickly."""
    return [_sample_run(run, PAGE_BYTES // len(runs)) for run in runs]


def _sample_run(run: Run, budget: int) -> dict[str, Any]:
    log, numbers, method = run.folder.episode_log, count(), run.config["method"]
    stride = math.ceil(log.size / budget) | 1  # odd, so that it does not line up with the group size
    episodes = list(map(_slim, log.read(lambda _: next(numbers) % stride == 0)))
    return {
        "name": run.name,
        "total": next(numbers),
        "episodes": episodes,
        "pictures": _thumbnails(run, episodes, budget),
        "signals": [name for name, weight in SIGNALS.items() if method[weight]],
        "key": next((key for game, key in BOARD_KEYS.items() if run.config["env"]["name"].endswith(game)), ""),
    }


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


def _slim(episode: dict[str, Any]) -> dict[str, Any]:
    turns = [
        {key: turn[key] for key in TURN_KEYS}
        | {"seen": turn["messages"][-1]["content"]}
        | {key: [round(value, 3) for value in turn.get(key) or ()] for key in TOKEN_KEYS}
        for turn in episode["turns"]
    ]
    return {key: episode[key] for key in EPISODE_KEYS} | {"turns": turns}

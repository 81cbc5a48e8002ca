"""Writes a self-contained report.html, and its figure and numbers as separate files beside it."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader

from claw.results.files import is_private, replacing
from claw.results.report import episodes, tables
from claw.results.report.figure import draw
from claw.results.report.runs import Arm, find_runs, sort_into_arms


def write_report(folders: Sequence[Path], failed_jobs: Mapping[str, str] | None = None) -> list[Arm]:
    """Reports on the runs in all the folders, and writes the report into the first."""
    runs, target = find_runs(folders), folders[0]
    arms = sort_into_arms(runs)
    figure = draw(arms)
    figure.savefig(target / "report.png", dpi=160)
    figure.savefig(target / "report.pdf")
    tables.write_csv(tables.per_run(arms), target / "report.csv")
    tables.write_csv(tables.curves(arms), target / "curves.csv")

    shown = [tables.scores(arms), tables.differences(arms), tables.unfinished(arms, failed_jobs)]
    shown += [tables.settings(arms), tables.per_run(arms)]
    assets = Environment(loader=PackageLoader("claw.results.report", "assets"), autoescape=True)
    page = assets.get_template("page.html").render(
        title=target.resolve().name,
        picture=base64.b64encode((target / "report.png").read_bytes()).decode(),
        tables=[table for table in shown if table.rows],
        health=tables.health(arms),
        runs=episodes.sample(runs),
    )
    with replacing(target / "report.html") as draft:
        draft.touch(0o600 if any(map(is_private, (run.folder.episodes_file for run in runs))) else 0o666)
        draft.write_text(page, encoding="utf-8")
    return arms

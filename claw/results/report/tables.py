"""Builds the report's tables, which the page, the console, the CSV files and W&B all share."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

from claw.results.health import diagnose
from claw.results.report import statistics
from claw.results.report.runs import Arm, Run, by_task, differing_keys

CURVE_KEY = re.compile(r"\w+/measure/.*|eval/env/\w+/success|eval/pass@\d+")
SCORES = ("first", "final", "best")


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[list[Any]]
    note: str = ""


def scores(arms: Sequence[Arm]) -> Table:
    evaluated = [arm for some in by_task(arms).values() for arm in some if any(map(_is_scored, arm.runs))]
    rows = [
        [arm.label, len(arm.counted), *(_score(arm, which) for which in SCORES), arm.task, arm.runs[0].model]
        for arm in evaluated
    ]
    note = "Means over finished seeds, with 95% bootstrap intervals. Best is the step that validation chose."
    return Table("Success", ["arm", "seeds", *SCORES, "task", "model"], rows, note)


def _score(arm: Arm, which: str) -> str:
    """A mean of only some seeds would mislead."""
    scores = arm.scores(which)
    return _over_seeds(scores if len(scores) == len(arm.counted) else [])


def _is_scored(run: Run) -> bool:
    return not all(row.get("eval/unchecked") for row in run.evaluations)


def parts(arms: Sequence[Arm]) -> Table:
    rows = []
    for arm in (arm for arm in arms if arm.runs[0].config["env"]["name"] == "mix"):
        for name in arm.runs[0].config["env"]["parts"]:
            series = [run.series(f"eval/env/{name}/success") for run in arm.counted]
            ends = ([points[at][1] for points in series if points] for at in (0, -1))
            rows.append([arm.label, name, *map(_over_seeds, ends)])
    return Table("Success on each part of the mix", ["arm", "part", "first", "final"], rows)


def _over_seeds(values: list[float]) -> str:
    return str(statistics.mean(values)) if len(values) > 1 else f"{fmean(values):.2f}" if values else "none"


def differences(arms: Sequence[Arm]) -> Table:
    rows = [row for some in by_task(arms).values() for row in _differences_on_one_task(some)]
    note = "In final success, with 95% bootstrap intervals over seeds. With few seeds such intervals are too narrow."
    return Table("Differences", ["arm", "against", "difference", "reading"], rows, note)


def _differences_on_one_task(arms: Sequence[Arm]) -> Iterator[list[Any]]:
    scored = (arm for arm in arms if any(map(_is_scored, arm.counted)))
    ranked = sorted(scored, key=lambda arm: -fmean(arm.scores("final")))
    pairs = list(combinations(ranked, 2))
    for ahead, behind in pairs if len(ranked) <= 4 else pairs[: len(ranked) - 1]:  # of many, the leader against each
        gap = statistics.difference(ahead.scores("final"), behind.scores("final"))
        seeds = min(len(ahead.counted), len(behind.counted))
        reading = "ahead" if gap.low > 0 else "no clear difference"
        if seeds < statistics.ENOUGH_SEEDS:
            reading = f"too few seeds to tell ({seeds}; {statistics.ENOUGH_SEEDS} or more are needed)"
        if ahead.counted[0].summary.get("split") != behind.counted[0].summary.get("split"):
            reading += ", but on other held-out tasks"
        yield [ahead.label, behind.label, str(gap) if seeds > 1 else f"{gap.value:.2f}", reading]


def settings(arms: Sequence[Arm]) -> Table:
    """Among arms of one task, since two tasks differ in most."""
    rivals = [some for some in by_task(arms).values() if len(some) > 1]
    differing = {key for some in rivals for key in differing_keys([arm.settings for arm in some])}
    shown = [arm for some in rivals for arm in some]
    rows = [[key, *(arm.settings[key] for arm in shown)] for key in arms[0].settings if key in differing]
    return Table("Settings that differ", ["key", *(arm.label for arm in shown)], rows)


def unfinished(arms: Sequence[Arm], failed_jobs: Mapping[str, str] | None = None) -> Table:
    """Lists unfinished runs and `failed_jobs`, which have no run folder if their config was refused."""
    runs = [run for arm in arms for run in arm.runs if not run.ended_well]
    rows = [[run.name, run.status, run.summary.get("step"), run.summary.get("error") or ""] for run in runs]
    listed = {run.name for run in runs}
    rows += [[name, "refused", None, error] for name, error in (failed_jobs or {}).items() if name not in listed]
    note = "These are left out of the scores."
    return Table("Failed and unfinished runs", ["run", "status", "step", "error"], rows, note)


def health(arms: Sequence[Arm]) -> Table:
    rows: list[list[Any]] = []
    for run in (run for arm in arms for run in arm.runs):
        findings: dict[str, list[Any]] = {}
        dtype, ignore_eos = run.config["hardware"]["dtype"], run.config["sampling"]["ignore_eos"]
        for index, row in enumerate(run.metrics):
            for name, finding in diagnose(run.metrics, index, dtype, ignore_eos).items():
                findings.setdefault(name, [run.name, row["step"], 0, finding])[2] += 1
        rows += findings.values()
    return Table("Health", ["run", "first at step", "steps", "finding"], rows)


def per_run(arms: Sequence[Arm]) -> Table:
    rows = []
    for arm in arms:
        for run in arm.runs:
            values = [round(run.scores[which], 4) if which in run.scores else None for which in SCORES]
            tasks = run.evaluations[-1]["eval/episodes"] if run.scores else None
            step, wall_time = run.summary.get("step"), run.summary.get("wall_time_s")
            rows.append([arm.label, run.config["seed"], run.status, step, *values, tasks, wall_time, run.name])
    return Table("Runs", ["arm", "seed", "status", "steps", *SCORES, "tasks", "wall_time_s", "run"], rows)


def curves(arms: Sequence[Arm]) -> Table:
    points = [(arm, run, row) for arm in arms for run in arm.runs for row in run.evaluations]
    measures = list(dict.fromkeys(key for _, _, row in points for key in row if CURVE_KEY.fullmatch(key)))
    rows = []
    for arm, run, row in points:
        values = [round(row[key], 4) if key in row else None for key in ("eval/success", *measures)]
        rows.append([arm.label, run.config["seed"], row["step"], round(row["time/total"], 1), *values])
    names = [key.replace("measure/", "") for key in measures]
    return Table("Curves", ["arm", "seed", "step", "wall_time_s", "success", *names], rows)


def write_csv(table: Table, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = [map(_escape_formula, row) for row in [table.columns, *table.rows]]
        csv.writer(file, lineterminator="\n").writerows(rows)


def _escape_formula(cell: Any) -> Any:
    """Escapes text that a spreadsheet would run as a formula."""
    risky = isinstance(cell, str) and (cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@")))
    return f"'{cell}" if risky else cell

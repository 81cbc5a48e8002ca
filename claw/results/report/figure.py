"""Plots success against steps and wall time: each seed, their mean and its interval."""

from collections.abc import Sequence
from itertools import cycle
from textwrap import shorten
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from claw.results.console import SPLIT_NAMES, counted
from claw.results.report import statistics
from claw.results.report.runs import Arm, Run, by_task

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's
DASHES = ("-", "--", ":", "-.")
LEGEND_LETTERS, TITLE_LETTERS = 130, 100  # across the figure
AXES = (("step", 1, "Step"), ("time/total", 60, "Wall time (minutes)"))


def draw(arms: Sequence[Arm]) -> Figure:
    """Each task gets a row of its own."""
    tasks = by_task(arms)
    heights = [3.7 + 0.2 * (len(some) // _legend_columns(some)) for some in tasks.values()]
    figure = Figure(figsize=(9, sum(heights)), layout="constrained")
    rows = figure.subfigures(len(tasks), squeeze=False, height_ratios=heights)[:, 0]
    for row, (task, some) in zip(rows, tasks.items(), strict=True):
        _draw_task(row, task, some)
    return figure


def _legend_columns(arms: Sequence[Arm]) -> int:
    return max(1, min(3, LEGEND_LETTERS // (max(len(arm.label) for arm in arms) + 18)))


def _draw_task(figure: Any, task: str, arms: Sequence[Arm]) -> None:
    losses = not any(run.progress for arm in arms for run in arm.runs)  # as in SFT with no environment
    panels = figure.subplots(1, 2, sharey=True)
    styles = cycle([(colour, dashes) for dashes in DASHES for colour in COLOURS])
    for arm, style in zip(arms, styles, strict=False):
        for panel, (key, unit, _) in zip(panels, AXES, strict=True):
            _draw_arm(panel, arm, key, unit, losses, *style)
    for panel, (_, _, label) in zip(panels, AXES, strict=True):
        panel.set(xlabel=label, ylim=(0, None) if losses else (-0.02, 1.02), xlim=(0, None))
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", alpha=0.25)
    panels[0].xaxis.get_major_locator().set_params(integer=True)
    splits = sorted({SPLIT_NAMES[run.config["eval"]["split"]] for arm in arms for run in arm.runs})
    evaluated = not losses and any(run.evaluations for arm in arms for run in arm.runs)
    unevaluated = "Training loss" if losses else "Trained turns judged good"
    panels[0].set_ylabel(f"Success on {' or '.join(splits)} tasks" if evaluated else unevaluated)
    models = ", ".join(dict.fromkeys(arm.runs[0].model for arm in arms))
    figure.suptitle(shorten(f"{task}, with {models}", TITLE_LETTERS), fontsize=11, parse_math=False)
    if any(len(arm.counted) > 1 for arm in arms):
        panels[1].set_title("Thin: seeds. Thick: mean. Band: 95% bootstrap interval.", fontsize=8, color="#555")
    if any(_shows_validation(run) for arm in arms for run in arm.runs):
        panels[0].set_title("Dotted: validation tasks.", fontsize=8, color="#555")
    if (legend := panels[0].get_legend_handles_labels())[0]:
        figure.legend(*legend, loc="outside lower center", ncols=_legend_columns(arms), frameon=False, fontsize=9)


def _shows_validation(run: Run) -> bool:
    """A test file is scored only at the start and the end, so validation shows what happened in between."""
    return len(run.series("validation/success")) > len(run.evaluations)


def _draw_arm(panel: Any, arm: Arm, key: str, unit: float, losses: bool, colour: str, dashes: str) -> None:
    def points(run: Run) -> list[tuple[dict[str, Any], float]]:
        return run.series("train/loss") if losses else run.progress

    def curve(run: Run) -> np.ndarray:
        return np.array([(row[key] / unit, value) for row, value in points(run)]).T

    evaluated = [run for run in arm.runs if points(run)]
    for run in evaluated:
        panel.plot(*curve(run), color=colour, linewidth=0.7, alpha=0.45)
        if _shows_validation(run):
            validated = np.array([(row[key] / unit, value) for row, value in run.series("validation/success")]).T
            panel.plot(*validated, color=colour, linewidth=1, linestyle=":")
    if not (curves := [curve(run) for run in arm.counted or evaluated[:1]]):
        return
    # Seeds reach a step at different times, so they are averaged only where all of them have been measured.
    start, end = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    grid = np.unique(np.clip(np.concatenate([x for x, _ in curves]), start, end))
    means = [statistics.mean(values) for values in np.array([np.interp(grid, x, y) for x, y in curves]).T]
    seeds = counted(len(curves), "seed") if arm.counted or arm.runs[0].ended_well else arm.runs[0].status
    label = f"{arm.label} ({seeds})".replace("$", r"\$")
    marker = "o" if len(grid) <= 2 else None
    panel.plot(grid, [m.value for m in means], color=colour, linestyle=dashes, linewidth=2, marker=marker, label=label)
    panel.fill_between(grid, [m.low for m in means], [m.high for m in means], color=colour, alpha=0.15, linewidth=0)

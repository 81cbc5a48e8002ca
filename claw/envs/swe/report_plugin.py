"""A pytest plug-in that runs only a task's tests, and writes down how each of them ended.

The task's own Python loads it. That may be an old one, so the annotations are quoted.
"""

import json
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
WANTED = set(json.loads((HERE / "tests.json").read_text()))
ended: "dict[str, set[str]]" = {"passed": set(), "skipped": set(), "failed": set()}


def names_of(test: str) -> "set[str]":
    """SWE-bench cuts an id at its first space."""
    return {test, test.partition(" ")[0]} & WANTED


def pytest_collection_modifyitems(items: Any) -> None:
    items[:] = [item for item in items if names_of(item.nodeid)]


def pytest_collectreport(report: Any) -> None:
    if not report.passed:  # a whole file is skipped, or cannot be imported
        ended[report.outcome].update(test for test in WANTED if test.startswith(report.nodeid))


def pytest_runtest_logreport(report: Any) -> None:
    fails_as_marked = report.when == "call" and hasattr(report, "wasxfail") and "xfail" in report.keywords
    outcome = "passed" if fails_as_marked else report.outcome
    if report.when == "call" or outcome != "passed":
        ended[outcome].update(names_of(report.nodeid))


def pytest_terminal_summary() -> None:
    outcomes = {test: outcome for outcome in ("skipped", "passed", "failed") for test in ended[outcome]}
    (HERE / "outcomes.json").write_text(json.dumps(outcomes))

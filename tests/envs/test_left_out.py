"""Tasks that an idle reply would win are left out of a run, and counted."""

import json
import sqlite3
from contextlib import closing

import pytest

from claw.records import episodes_of

pytestmark = pytest.mark.slow
IDLE = 3  # the first rows of each file


@pytest.fixture(params=["sql", "terminal"])
def problem(request, tmp_path):
    """Gives a run's settings, and the reason to leave out its first tasks."""
    settings = [f"env={request.param}", f"env.tasks={tmp_path}/tasks.jsonl", "env.max_turns=1", "sampling.max_tokens=2"]
    tasks = [(f"{'Idle' if n < IDLE else 'Work'} {n}", n) for n in range(24)]
    if request.param == "sql":
        with closing(sqlite3.connect(tmp_path / "data.sqlite")) as connection:
            connection.execute("CREATE TABLE numbers AS SELECT 1 AS n")
        settings.append(f"env.database={tmp_path}/data.sqlite")
        rows = [{"question": text, "query": f"SELECT n FROM numbers WHERE {n} >= {IDLE}"} for text, n in tasks]
        reason = "has a query with no rows"
    else:
        rows = [{"instruction": text, "check": f"test {n} -lt {IDLE} || test -e a"} for text, n in tasks]
        reason = "has a check that passes on the untouched folder"
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return settings, reason


def test_a_run_counts_them_and_plays_none(problem, open_loop):
    settings, reason = problem
    source = open_loop(*settings, "env.url=null").source
    (said,) = source.tasks.left_out
    assert said.startswith(f"{IDLE} of 24 tasks are left out, since each {reason}. The first is ")
    drawn = [task for step in range(1, 30) for task in source.tasks.training(step)]
    assert all(task.seed % 24 >= IDLE for task in (*drawn, *source.tasks.evaluation))
    played = list(episodes_of(source.collect(1)))
    assert {(episode.failure, episode.success) for episode in played} == {(None, False)}


def test_claw_check_counts_them(problem, arguments, claw, said):
    settings, reason = problem
    with pytest.raises(SystemExit, match="unusable tasks"):
        claw("check", *arguments, *settings)
    assert f"{IDLE} of 24 tasks are left out, since each {reason}" in " ".join(said().split())

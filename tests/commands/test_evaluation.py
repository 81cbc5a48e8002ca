"""`claw eval`: pass@k, saved replies, paired comparisons, and plain models."""

import csv
from itertools import combinations
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from claw.results.files import read_rows
from claw.results.report.statistics import pass_at, sign_test
from toys import playing

COPY = *playing("Copy"), "method=rl", "eval.split=train", "eval.held_out_share=0"


def table(path):
    return {row["measure"]: row for row in csv.DictReader(path.read_text().splitlines())}


def solved(folder):
    """Each task's tries."""
    rows = list(read_rows(folder / "episodes.jsonl"))
    return [[row["success"] for row in rows if row["group"] == group] for group in range(rows[-1]["group"] + 1)]


@given(st.lists(st.booleans(), min_size=1, max_size=9), st.data())
def test_pass_at_k_is_the_mean_over_all_subsets(tries, data):
    k = data.draw(st.integers(1, len(tries)))
    assert pass_at(k, sum(tries), len(tries)) == pytest.approx(fmean(map(any, combinations(tries, k))))


@given(st.integers(1, 2000), st.integers(0, 2000))
def test_the_sign_test_is_scipys(better, worse):
    assert sign_test(better, worse) == pytest.approx(stats.binomtest(better, better + worse).pvalue, abs=1e-9)


def test_the_scores_follow_from_the_saved_replies(train, claw, env_url, tmp_path):
    run = train(*COPY, "steps=0")
    claw("eval", str(run), "k=1,3", "eval.episodes_per_task=6", f"env.url={env_url}", "trust=true")
    (folder,) = run.glob("evaluations/*")
    tasks, scores = solved(folder), table(folder / "scores.csv")
    assert list(scores) == ["mean@6", "pass@1", "pass@3"]
    assert 0 < float(scores["mean@6"]["value"]) == round(fmean(map(fmean, tasks)), 3) < float(scores["pass@3"]["value"])
    assert float(scores["pass@3"]["value"]) == round(
        fmean(any(some) for one in tasks for some in combinations(one, 3)), 3
    )


@pytest.mark.slow
def test_two_checkpoints_or_runs_are_compared_task_by_task(train, claw, env_url, tmp_path, said):
    run = train("steps=2", "train.lr=0.02", "checkpoint.every=1", "eval.episodes=20")
    other = train("steps=0", "seed=1", "eval.episodes=20", f"run_dir={tmp_path / 'other'}")
    common = f"env.url={env_url}", "k=8"  # enough tries that some task changes
    claw("eval", str(run), "checkpoint=base,2", "to=both", *common)
    changes = [
        fmean(after) - fmean(before)
        for before, after in zip(*map(solved, sorted(tmp_path.glob("both/?"))), strict=True)
    ]
    row = table(tmp_path / "both/difference.csv")["mean@8"]
    interval = stats.bootstrap([changes], fmean, vectorized=False, method="percentile", rng=0).confidence_interval
    assert any(changes)
    assert float(row["value"]) == round(fmean(changes), 3)
    assert [float(row["low"]), float(row["high"])] == pytest.approx(list(interval), abs=0.03)
    assert "Step 2 minus The base model" in said()

    claw("eval", str(other), str(run / "checkpoints/step-2"), "to=runs", *common)
    assert solved(tmp_path / "runs/2") == solved(tmp_path / "both/2")
    with pytest.raises(SystemExit, match="cannot be paired"):
        claw("eval", str(run), str(train("steps=0", f"run_dir={tmp_path / 'fewer'}")), *common)


def test_a_plain_model_is_scored_on_all_of_a_file(claw, model_path, tmp_path, said):
    (tmp_path / "sums.csv").write_text("question,answer\n" + "".join(f"{n} up,{n + 1}\n" for n in range(7)))
    claw("eval", f"model.path={model_path}", "hardware=cpu", "env=qa", "env.tasks=sums.csv", "sampling.max_tokens=2")
    assert "of 7 tasks of sums.csv" in said()
    assert len(solved(*tmp_path.glob("runs/evaluations/*"))) == 7


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["k=0"], "whole numbers from 1"),
        (["k=4", "eval.episodes_per_task=2"], "at least that many"),
        (["k=4", "eval.temperature=0"], "all alike"),
        (["checkpoint=best"], "Only a run has checkpoints"),
        (["k=2", "best_of=2"], "best_of scores one"),
    ],
)
def test_settings_that_make_no_sense_are_refused(claw, more, message):
    with pytest.raises(SystemExit, match=message):
        claw("eval", "model.path=/no/model", *more)


def test_a_forgotten_folder_does_not_score_the_default_model(claw):
    with pytest.raises(SystemExit, match="Give a run's folder first"):
        claw("eval", "k=1,8")

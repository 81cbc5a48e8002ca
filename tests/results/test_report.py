import csv
import runpy
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel
from scipy import stats

import tiny
from claw.commands.export import export
from claw.config import ROOT
from claw.config.commands import ExportConfig
from claw.config.compose import compose, to_plain
from claw.engines.engine import Request
from claw.engines.vllm import VllmEngine
from claw.errors import ClawError
from claw.records import Prompt
from claw.results.files import append_rows
from claw.results.folder import RunFolder
from claw.results.report import experiments, statistics, tables
from claw.results.report.write import write_report
from claw.runtime.placement import ThisMachine
from made_up import scored


def written_run(path, final, *overrides, status="finished", **metrics):
    """A run folder with known scores."""
    folder = RunFolder(path)
    path.mkdir(parents=True)
    folder.write_config(to_plain(compose(["hardware=cpu", "steps=1", *overrides])))
    folder.write_summary({"status": status, "step": 1, "error": None, "hardware": {}, "versions": {}})
    common = {"eval/episodes": 20, "signal/both": 1, "rollout/success": 0.1}
    rows = [
        {"step": 0, "time/total": 1, "eval/success": 0.1},
        {"step": 1, "time/total": 9, "eval/success": final} | metrics,
    ]
    append_rows(folder.metrics_file, [common | row for row in rows])
    return folder


def written_sweep(path, **finals):
    for method, scores in finals.items():
        for seed, final in enumerate(scores):
            written_run(path / f"{method}{seed}", final, f"method={method}", f"seed={seed}")
    return write_report([path])


@pytest.mark.parametrize(("successes", "trials"), [(0, 10), (19, 22), (50, 50)])
def test_wilsons_interval_matches_scipy(successes, trials):
    found = statistics.share(successes, trials)
    assert (found.low, found.high) == pytest.approx(
        tuple(stats.binomtest(successes, trials).proportion_ci(method="wilson"))
    )


def test_the_bootstrap_matches_scipy():
    these, those = np.random.default_rng(0).random((2, 10))
    expected = stats.bootstrap((these, those), lambda a, b: a.mean() - b.mean(), method="percentile", rng=1)
    found = statistics.difference(these, those)
    assert (found.low, found.high) == pytest.approx(tuple(expected.confidence_interval), abs=0.015)


@pytest.mark.slow
def test_arms_are_compared_and_too_few_seeds_are_admitted(tmp_path):
    written_run(tmp_path / "crashed", 0.0, "method=rl", "seed=9", status="failed")
    arms = written_sweep(tmp_path, rl=[0.1, 0.2, 0.3, 0.2], combine=[0.9, 0.8, 1.0, 0.9], opd=[0.5, 0.6])
    assert {row[0]: (row[1], row[3][:4]) for row in tables.scores(arms).rows} == {
        "method=rl": (4, "0.20"),
        "method=rl (unfinished: seed 9, to step 1)": (1, "0.00"),
        "method=opd": (2, "0.55"),
        "method=combine": (4, "0.90"),
    }
    readings = {(row[0], row[1]): row[3] for row in tables.differences(arms).rows}
    assert readings["method=combine", "method=rl"] == "ahead"
    assert "too few seeds" in readings["method=combine", "method=opd"]
    assert [row[:2] for row in tables.unfinished(arms).rows] == [["crashed", "failed"]]
    differing = [row[0] for row in tables.settings(arms).rows]
    assert differing[:3] == ["method.name", "method.rl_weight", "method.opd_weight"]
    assert all(key.startswith("method.") for key in differing)
    assert all((tmp_path / f"report.{ending}").stat().st_size for ending in ("html", "png", "pdf", "csv"))


@pytest.mark.slow
def test_runs_are_compared_only_on_one_task_which_is_named_with_the_model(tmp_path):
    for name, final in {"rl": 0.2, "opd": 0.4}.items():
        written_run(tmp_path / name, final, f"method={name}")
    written_run(tmp_path / "lake", 0.9, "env=frozenlake", "model=granite4_350m")
    for name in ("sums", "capitals"):
        written_run(tmp_path / name, 0.5, "env=qa", f"env.tasks=data/{name}.csv")
    arms = write_report([tmp_path])
    assert sorted({tuple(row[-2:]) for row in tables.scores(arms).rows}) == [
        ("frozenlake", "granite-4.0-350m"),
        *((task, "SmolLM2-135M-Instruct") for task in ("qa (capitals.csv)", "qa (sums.csv)", "sokoban")),
    ]
    assert [row[2] for row in tables.differences(arms).rows] == ["0.20"]


def test_files_of_one_name_in_two_folders_are_two_tasks(tmp_path):
    for name in ("sums", "capitals"):
        written_run(tmp_path / name, 0.5, "env=qa", f"env.tasks={name}/train.csv")
    assert len({arm.task for arm in write_report([tmp_path])}) == 2


def test_two_training_files_are_compared_on_one_test_file(tmp_path):
    for name, final in {"small": 0.2, "large": 0.5}.items():
        written_run(tmp_path / name, final, "env=qa", f"env.tasks={name}.csv", "env.test_tasks=test.csv")
    arms = write_report([tmp_path])
    assert {(arm.task, arm.label) for arm in arms} == {
        ("qa (test.csv)", f"env.tasks={name}.csv") for name in ("small", "large")
    }
    assert len(tables.differences(arms).rows) == 1


def test_a_stopped_chat_is_no_failure(tmp_path):
    written_run(tmp_path / "chat", 0.0, "env=chat", "steps=null", status="interrupted")
    written_run(tmp_path / "game", 0.0, status="interrupted")
    assert [row[0] for row in tables.unfinished(write_report([tmp_path])).rows] == ["game"]


@pytest.mark.slow
def test_success_is_not_shown_where_nothing_can_succeed(train, remote, said, tmp_path):
    (tmp_path / "asked.csv").write_text("question\n" + "".join(f"Say something about {n}\n" for n in range(20)))
    remote.script.append(r"\boxed{5}")
    reward = "reward=relative", "reward.objective=Be kind.", remote.url
    run_dir = train("env=qa", "env.url=null", f"env.tasks={tmp_path / 'asked.csv'}", *reward, "sampling.max_tokens=4")
    assert ("success 0.00" in (shown := said()), "success is not measured" in shown) == (False, True)
    assert not tables.scores(write_report([run_dir])).rows


def test_an_arm_with_a_first_stage_is_named_by_its_method(tmp_path):
    written_run(tmp_path / "one", 0.4, "method=rl")
    written_run(tmp_path / "two", 0.7, "method=rl", "train.lr=0.1", "+first_stage.method=sft", "+first_stage.steps=2")
    written_run(tmp_path / "other", 0.5, "method=opd")
    assert {arm.label for arm in write_report([tmp_path])} == {"method=rl", "method=rl first_stage=sft", "method=opd"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metrics", "words"),
    [
        ({"signal/both": 0}, "No group has a signal"),
        ({"train/logprob_gap": 0.02}, "differ by 0.02"),
        ({"rollout/truncated_share": 0.8}, "80% of replies are cut off"),
        ({"rollout/failed/timeout": 3, "rollout/episodes": 8}, "3 of 8 rollout episodes failed with timeout"),
    ],
)
def test_health_is_told_in_plain_words(tmp_path, metrics, words):
    written_run(tmp_path / "run", 0.5, **metrics)
    ((*_, finding),) = tables.health(write_report([tmp_path])).rows
    assert words in finding


def test_a_collapse_of_entropy_is_noticed(tmp_path):
    folder = written_run(tmp_path / "run", 0.2, **{"rollout/entropy": 1.0})
    append_rows(
        folder.metrics_file,
        [{"step": step, "signal/both": 1, "rollout/success": 0.1, "rollout/entropy": 0.01} for step in range(2, 8)],
    )
    ((_, step, _, finding),) = tables.health(write_report([tmp_path])).rows
    assert (step, finding[:21]) == (6, "Entropy has collapsed")


def test_a_sweep_over_a_key_for_speed_keeps_its_arms_apart(tmp_path):
    for tokens in (320, 640):
        written_run(tmp_path / str(tokens), 0.5, f"hardware.micro_batch_tokens={tokens}")
    assert [arm.label[-3:] for arm in write_report([tmp_path])] == ["320", "640"]


@pytest.mark.slow
def test_two_judges_are_two_arms_and_a_repeated_seed_splits_none(tmp_path):
    for seed, threads in enumerate([1, 2, 3]):
        written_run(
            tmp_path / f"a{seed}", 0.9, "reward=judge", "reward.url=a", f"seed={seed}", f"hardware.threads={threads}"
        )
    for name in ("b", "again"):
        written_run(tmp_path / name, 0.1, "reward=judge", "reward.url=b", "hardware.threads=1")
    assert [(arm.label, len(arm.counted)) for arm in write_report([tmp_path])] == [
        ("reward.url=a", 3),
        ("reward.url=b", 1),
    ]


def test_a_formula_stays_text_in_the_csv(tmp_path):
    written_run(tmp_path / "=SUM(A1)", 0.5)
    write_report([tmp_path])
    (row,) = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert (row["run"], row["final"]) == ("'=SUM(A1)", "0.5")


def test_a_folder_without_runs_is_explained(tmp_path):
    with pytest.raises(ClawError, match="no run in"):
        write_report([tmp_path])


@pytest.mark.slow
def test_a_rerun_is_held_against_the_record(tmp_path, monkeypatch):
    monkeypatch.setattr(experiments, "experiment_folder", tmp_path.joinpath)
    (tmp_path / "claim").mkdir()
    written_sweep(tmp_path / "then", rl=[0.4, 0.5], combine=[0.8, 0.9])
    record = runpy.run_path(ROOT / "scripts/dev/record_experiment.py")["record"]
    record(tmp_path / "then", tmp_path / "claim")
    now = written_sweep(tmp_path / "now", rl=[0.55], combine=[0.6], opd=[0.1])
    readings = {row[0]: row[3].split()[0] for row in experiments.against_record("claim", now).rows}
    assert readings == {"method=rl": "within", "method=combine": "BELOW", "method=opd": "nothing"}


@pytest.mark.parametrize(("minutes", "reading"), [(15, "within"), (5, "nothing")])
def test_runs_of_the_same_minutes_are_compared_whatever_their_steps(tmp_path, monkeypatch, minutes, reading):
    monkeypatch.setattr(experiments, "experiment_folder", tmp_path.joinpath)
    scored(tmp_path / "claim" / "run", 8, "method=rl", "max_minutes=15", last_step=20)
    write_report([tmp_path / "claim"])
    (tmp_path / "claim" / "report.csv").rename(tmp_path / "claim" / "results.csv")
    scored(tmp_path / "now", 8, "method=rl", f"max_minutes={minutes}", last_step=30)
    (row,) = experiments.against_record("claim", write_report([tmp_path / "now"])).rows
    assert row[3].split()[0] == reading


@pytest.mark.slow
def test_eval_repeats_the_runs_own_scores(train, claw, said):
    folder = RunFolder(train("eval.episodes=22", "train.lr=0.05"))
    for checkpoint, row in (("base", folder.metrics()[0]), ("final", folder.metrics()[-1])):
        said()
        claw("eval", str(folder.path), f"checkpoint={checkpoint}")
        assert f"success {statistics.share(round(22 * row['eval/success']), 22)}" in said()
    for mistake, words in [
        ("checkpoint=77", "It has: final, best"),
        ("eval.episode=3", r"Did you mean eval\.episodes"),
        ("model.lora_alpha=99", "trained with model.lora_alpha=32"),
    ]:
        with pytest.raises(SystemExit, match=words):
            claw("eval", str(folder.path), "hardware=cpu", mistake)


@pytest.mark.slow
def test_a_changed_task_file_is_refused_and_a_test_file_is_scored_whole(arguments, claw, said, tmp_path):
    def write(name, numbers):
        (tmp_path / name).write_text("question,answer\n" + "".join(f"Say {n},{n}\n" for n in numbers))

    write("a.csv", range(20))
    write("b.csv", range(50, 54))
    run = "run", *arguments, "env=qa", "env.tasks=a.csv", "sampling.max_tokens=2", "steps=0"
    claw(*run)
    claw("eval", "run", "env.tasks=b.csv")
    assert "of 4 tasks of b.csv" in said()
    write("a.csv", range(40))
    with pytest.raises(SystemExit, match="The tasks have changed"):
        claw(*run)
    claw("eval", "run")
    assert "The tasks have changed" in said()


def test_an_export_has_the_adapters_logits_and_overwrites_nothing(train, model_path):
    run_dir = train("train.lr=0.05")
    export(run_dir, ExportConfig())
    load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.tensor([[5, 6, 7]])
    merged = load(run_dir / "model-step-2")(ids).logits
    assert torch.allclose(
        merged, PeftModel.from_pretrained(load(model_path), run_dir / "adapter")(ids).logits, atol=1e-4
    )
    assert not torch.allclose(merged, load(model_path)(ids).logits, atol=1e-2)
    assert transformers.AutoTokenizer.from_pretrained(run_dir / "model-step-2").chat_template
    assert len({file.stat().st_mode for file in (run_dir / "model-step-2").iterdir()}) == 1
    with pytest.raises(ClawError, match="not empty"):
        export(run_dir, ExportConfig(to=run_dir))


@pytest.mark.vllm
@pytest.mark.usefixtures("vllm_on_path")
def test_vllm_serves_an_export_with_the_adapters_logprobs(train, tmp_path):
    base = tiny.make_model(tmp_path / "base", head_dim=64)
    run_dir = train(f"model.path={base}", "train.lr=0.05")
    export(run_dir, ExportConfig(to=tmp_path / "merged"))
    config = compose(["hardware=cpu", "engine=vllm", f"model.path={tmp_path / 'merged'}"])
    untrained = tiny.network_of(config.model.path, trained=False, context_tokens=512)
    with closing(VllmEngine(config, untrained, ThisMachine(tmp_path))) as engine:
        (completion,) = engine.generate([Request(Prompt((5, 6, 7)), 1.0, 8, seed=0)])
    adapted = PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), run_dir / "adapter")
    assert completion.logprobs == pytest.approx(tiny.stock_sampled(adapted, (5, 6, 7), completion).tolist(), abs=2e-4)

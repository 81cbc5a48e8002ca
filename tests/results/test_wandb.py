import json
import shutil

import pytest
import wandb

import offline_wandb
from claw.results.folder import RunFolder


@pytest.fixture(autouse=True)
def fresh_wandb(monkeypatch, tmp_path):
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    yield
    wandb.teardown()


def test_without_an_account_it_logs_offline_and_a_resume_repeats_no_step(train, said):
    run_dir = train("wandb.mode=auto", "checkpoint.every=1")
    assert "wandb sync" in said()
    shutil.rmtree(run_dir / "checkpoints" / "step-2")  # as if it had crashed after logging step 2
    train("wandb.mode=auto", "steps=3")

    history, metrics = offline_wandb.history(run_dir), RunFolder(run_dir).metrics()
    assert [row["_step"] for row in history] == [0, 1, 2, 3]
    assert [row["train/loss"] for row in history[1:]] == [row["train/loss"] for row in metrics[1:]]
    runs = offline_wandb.runs(run_dir)
    assert len({run.run_id for run in runs}) == 1
    assert offline_wandb.values(runs[0].config.update)["method"]["name"] == "combine"
    tables = [json.loads(path.read_text()) for path in run_dir.glob("wandb/offline-run-*/files/media/table/*")]
    assert len(tables) == 3
    assert all("I move" in table["data"][0][-1] for table in tables)


@pytest.mark.slow
def test_logged_in_but_unreachable_falls_back_to_offline(train, said, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setattr("claw.results.wandb_logger.INIT_TIMEOUT_S", 8)
    run_dir = train("wandb.mode=auto", "steps=1")
    assert "cannot be reached" in said()
    assert [row["_step"] for row in offline_wandb.history(run_dir)] == [0, 1]


def test_its_failure_does_not_stop_training(train, said, monkeypatch):
    monkeypatch.setattr(wandb.Run, "log", lambda *_, **__: 1 / 0)
    assert RunFolder(train("wandb.mode=offline")).summary()["status"] == "finished"
    assert said().count("W&B failed") == 1

"""The commands, as a user starts and stops them."""

import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import psutil
import pytest
import torch

import tiny
from claw import cli
from claw.tracking.folder import RunFolder


@contextmanager
def started(*command, until):
    with subprocess.Popen(
        [sys.executable, "-m", *command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            line = next((line for line in process.stdout if until in line), None)
            assert line, f"it ended without saying {until}"
            yield process, line, psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()


def assert_gone(children):
    assert children
    _, alive = psutil.wait_procs(children, timeout=30)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


@pytest.fixture
def claw(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["claw", *arguments])
        cli.main()

    return call


def test_ctrl_c_saves_and_leaves_nothing_behind(arguments, tmp_path):
    with started("claw.run", *arguments, "steps=999", "checkpoint.every=999", until="  2/999") as (
        process,
        _,
        children,
    ):
        process.send_signal(signal.SIGINT)
        output = process.stdout.read()
        assert process.wait() == 130
    folder = RunFolder(tmp_path / "run")
    assert "Traceback" not in output
    assert f"Saved at step {folder.checkpoints.latest()}." in output
    assert folder.checkpoints.latest() == folder.metrics()[-1]["step"] >= 2
    assert folder.summary()["status"] == "interrupted"
    assert_gone(children)


@pytest.mark.slow
def test_the_server_does_not_outlive_a_killed_run(arguments):
    with started("claw.run", *arguments, "steps=999", until="  1/999") as (process, _, children):
        process.kill()
    assert_gone(children)


@pytest.mark.slow
def test_a_dead_server_ends_the_run_with_its_last_lines(arguments):
    with started("claw.run", *arguments, "steps=999", until="  1/999") as (process, _, children):
        children[-1].kill()
        output = process.stdout.read()
        assert process.wait() == 1
    assert "stopped answering" in output
    assert "Serving bandit" in output
    assert "Traceback" not in output


def test_a_run_attaches_to_a_server_started_alone_and_its_config_reproduces_it(claw, arguments, tmp_path):
    with started("claw", "serve-env", "port=0", until="Serving") as (_, line, _):
        url = re.search(r"http://127\.0\.0\.1:\d+", line)[0]
        claw("run", *arguments, f"env.url={url}")
        claw("run", f"--config-path={tmp_path / 'run'}", f"run_dir={tmp_path / 'again'}")
        assert httpx.get(f"{url}/health").json()["active_environments"] == 0
    first, again = (tmp_path / name / "adapter" / "adapter_model.safetensors" for name in ("run", "again"))
    assert first.read_bytes() == again.read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["again", "run"]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("stpes=3", "Did you mean steps?"),
        ("lr=0.1", "Did you mean train.lr?"),
        ("env.sise=7", "Did you mean env.size?"),
        ("+env.sise=7", "Did you mean env.size?"),
        ("method=ppo", "Choose from: combine, opd, rl"),
        ("model=gpt5", "set model.path"),
        ("model.path=/no/such/model", "or its folder"),
        ("model.lora_layers=[q_proj,v_prj]", "no layer 'v_prj'"),
        ("run_dir=runs/seed=1", "in quotes"),
        ("steps=many", "Bad value for steps"),
        ("train.lr=-1", "at least 0"),
        ("train.lr=nan", "finite"),
        ("env.view=photo", "relative, grid"),
        ("env.max_turns=0", "env.max_turns"),
        ("env=custom", "env._target_=VALUE"),
        ("env._target_=nowhere.Game", "Cannot import"),
        ("env.boxes=9", "max_moves must be"),
        ("reward.hints=maybe", "reward.hints"),
        ("sampling.temperature=0", "above 0"),
        ("sampling.top_k=2", "Leave it out"),
        ("env.url=http://127.0.0.1:9", "leave env.url out"),
        ("sokoban", "key=value"),
        pytest.param(
            "hardware=gpu", "Use hardware=cpu", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="GPU")
        ),
    ],
)
def test_a_mistake_gets_one_line_with_the_remedy(claw, arguments, mistake, words):
    with pytest.raises(SystemExit) as ended:
        claw("run", *arguments, mistake)
    assert words in ended.value.code
    assert "\n" not in ended.value.code


def test_a_taken_port(claw, arguments):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for command, key in ((["run", *arguments], "env.port"), (["serve-env"], "port")):
            with pytest.raises(SystemExit, match=f"Cannot use port {port}.*Set {key} to another"):
                claw(*command, f"{key}={port}")


def test_a_missing_vllm_names_its_install_command(claw, arguments):
    with pytest.raises(SystemExit, match=r"pip install -e '\.\[vllm\]'"):
        claw("run", *arguments, "engine=vllm", "engine.executable=no-such-vllm")


def test_help_shows_options_and_examples(claw, capsys):
    claw("--help")
    with pytest.raises(SystemExit):
        claw("run", "--help")
    shown = capsys.readouterr().out
    assert all(words in shown for words in ("claw serve-env", "Examples", "method: combine, opd, rl", "tasks_per_step"))


@pytest.mark.vllm
@pytest.mark.usefixtures("vllm_on_path")
def test_a_run_trains_against_real_vllm_and_reports_its_death(arguments, tmp_path):
    model = f"model.path={tiny.make_model(tmp_path / 'model', head_dim=64)}"
    settings = model, "engine=vllm", "model.context_tokens=512", "train.lr=0.01", "steps=999"
    with started("claw.run", *arguments, *settings, until="  3/999") as (process, _, children):
        next(child for child in children if "serve" in child.cmdline()[:3]).kill()
        output = process.stdout.read()
        assert process.wait() == 1
    assert "vllm.log" in output
    assert all(
        row["train/logprob_gap"] < 1e-4 < row["train/grad_norm"] for row in RunFolder(tmp_path / "run").metrics()[1:]
    )
    assert_gone(children)

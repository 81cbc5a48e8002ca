"""Learner ranks and Ray, on CPU processes."""

import os
import subprocess
import sys
from contextlib import closing, contextmanager
from copy import deepcopy

import psutil
import pytest
import torch
from safetensors.torch import load_file

import tiny
import toys
from chatting import eventually, user
from claw.config.compose import compose
from claw.errors import ClawError
from claw.model.loading.load import load_network, load_template
from claw.records import Completion, Turn
from claw.results.folder import RunFolder
from claw.runtime.cluster import PRIVATE
from claw.runtime.placement import ThisMachine
from claw.seeds import derive_seed
from claw.trainers.learner import Learner
from claw.trainers.local import LocalTrainer
from claw.trainers.ranks.trainer import RankTrainer
from processes import assert_gone, command_of, descendant, started

pytestmark = pytest.mark.distributed

TWO_NODES = """
import sys
from ray.cluster_utils import Cluster
cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
cluster.add_node(num_cpus=1)
print("at", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


def flat(tensors):
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors])


def turns_for(template):
    def turn(text, ids, advantage, hint):
        completion = Completion(ids, (-6.0,) * len(ids), 0.8, 0, "stop")
        return Turn([user(text)], template.prompt([user(text)]), completion, "", advantage=advantage, hint=hint)

    uneven = [turn("hello " * 9, tuple(range(5, 55)), -0.5, "go"), turn("left", (5, 6), 1.0, "up")]
    uneven += [turn("left", (5, 7, 8), -1.0, None), turn("up", (9,), 0.0, "down"), turn("up", (8, 8), 0.0, None)]
    return uneven, [turn("down", (5, 6, 7), -1.0, "go")]  # the second leaves a rank with nothing


@pytest.mark.parametrize(
    "settings",
    [
        ["method=rl"],
        ["method=opd", "train.optimizer=muon", "hardware.shard_layers=true"],
        ["method=combine", "model.tuning=full", "method.kl_weight=0.1"],
        ["method=gspo", "method.clip_low=1", "method.clip_high=9", "method.importance_cap=2"],
    ],
)
def test_two_ranks_give_one_processs_gradients(arguments, tmp_path, settings):
    unclipped = "train.max_grad_norm=1e9", "train.beta1=0", "train.optimizer=adamw", "hardware.micro_batch_tokens=16"
    config = compose([*arguments, *unclipped, "hardware.learners=2", "train.lr=1e-3", *settings])
    template, method, train = load_template(config.model), config.method, config.train
    networks = [load_network(config.model, config.hardware, derive_seed(config.seed, "adapter")) for _ in range(3)]
    tiny.disturb(networks[0])
    alone = Learner(LocalTrainer(networks[0], method, train), template, method, train)
    with closing(RankTrainer(config, ThisMachine(tmp_path), lambda: networks[1])) as ranks:
        together = Learner(ranks, template, method, train)
        for step, turns in enumerate(turns_for(template), 1):
            ranks._same_disk = step == 1  # from another machine, the files travel with the calls
            alone.save(tmp_path / str(step))
            together.load(tmp_path / str(step))
            before, copies = flat(networks[0].trainable()), deepcopy(turns)
            expected, found = (
                one.update(one.prepare_episodes([[turn] for turn in some], 0), step)
                for one, some in ((alone, turns), (together, copies))
            )
            for key in ("train/loss", "train/grad_norm", "train/logprob_gap"):
                assert found[key] == pytest.approx(expected[key], rel=1e-4)
            assert [turn.pull or [] for turn in copies] == [pytest.approx(turn.pull or [], abs=1e-4) for turn in turns]
            # With no momentum, the optimiser's average is the gradient itself.
            together.save(saved := tmp_path / f"ranks-{step}")
            stored = torch.load(saved / "learner.pt"), alone.trainer.state_dict()
            states = [one["optimizer"].values() for one in stored]
            replies = [(turn.prompt, turn.completion) for turn in turns]
            assert torch.allclose(ranks.sampled_logprobs(replies), ranks.local().sampled_logprobs(replies), atol=1e-5)
            tiny.assert_same_gradient(
                *(flat(one.get("exp_avg", one.get("average")) for one in some) for some in states)
            )
            tiny.assert_same_gradient(*(flat(one.trainable()) - before for one in networks[1::-1]), tolerance=1e-2)
            ranks.save_weights(published := tmp_path / f"published-{step}")
            for folder in (published, saved / networks[0].folder_name):
                networks[2].load_weights(folder)
                assert torch.equal(flat(networks[2].trainable()), flat(networks[1].trainable()))
        ranks._same_disk = True
        with pytest.raises(ClawError, match="Cannot write"):
            ranks.save(saved / "learner.pt" / "below a file")


@pytest.mark.vllm
@pytest.mark.usefixtures("vllm_on_path")
def test_with_ranks_and_vllm_the_runs_own_process_loads_no_model(train, tmp_path, monkeypatch):
    path = tiny.make_model(tmp_path / "model", head_dim=64)
    monkeypatch.delattr("claw.components.load_network")
    settings = "engine=vllm", "hardware.learners=1", f"model.path={path}", "model.context_tokens=512"
    folder = RunFolder(train(*settings, "steps=1"))
    assert folder.metrics()[1]["train/logprob_gap"] < 1e-4 < folder.metrics()[1]["train/grad_norm"]
    assert (folder.checkpoints.latest(), folder.config()["engine"]["replicas"]) == (1, None)


def test_a_lost_rank_goes_back_to_a_checkpoint_which_one_process_then_resumes(arguments, train, tmp_path):
    held = toys.waiting(2, tmp_path / "killed")
    settings = "steps=4", "checkpoint.every=2", "hardware.learners=2", *held
    with started("claw.run", *arguments, *settings, until=" 2/4") as (process, _, children):
        eventually(lambda: (tmp_path / "run" / "checkpoints" / "step-2").exists())
        descendant(process, "claw.trainers.ranks").kill()
        (tmp_path / "killed").touch()
        output = process.stdout.read()
        assert process.wait() == 0, output
    assert "The run goes back to step 2" in output
    assert_gone(children)
    chosen = "method=combine", "steps=5"  # the command has stored its choice
    runs = train(*chosen, *held), train(*chosen, f"run_dir={tmp_path / 'alone'}")
    assert [row["step"] for row in RunFolder(runs[0]).metrics()] == list(range(6))
    tiny.assert_same_gradient(
        *(flat(load_file(run / "adapter" / "adapter_model.safetensors").values()) for run in runs), 1e-2
    )


@contextmanager
def two_nodes(folder, monkeypatch):
    """Ray asks the clouds' metadata addresses unless its home has this file."""
    folder.mkdir()
    (folder / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    environment = os.environ | PRIVATE | {"HOME": str(folder), "CLAW_HOME": os.environ["HOME"]}
    with subprocess.Popen(
        [sys.executable, "-c", TWO_NODES], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as cluster:
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(folder / ".ray" / "auth_token")}
        for name, value in (PRIVATE | token).items():
            monkeypatch.setenv(name, value)
        yield cluster, next(line.split()[1] for line in cluster.stdout if line.startswith("at "))


@pytest.mark.vllm
@pytest.mark.usefixtures("vllm_on_path")
def test_sokoban_trains_on_two_nodes_and_survives_a_killed_server_and_a_killed_replica(
    arguments, tmp_path, monkeypatch
):
    model = f"model.path={tiny.make_model(tmp_path / 'model', head_dim=64)}", "model.context_tokens=512"
    spread = "hardware.learners=2", "engine.replicas=2", "env.servers=2", "train.max_lag=1", "train.lr=0.01", "steps=8"
    with two_nodes(tmp_path / "home", monkeypatch) as (cluster, address):
        settings = *arguments, *model, *spread, "hardware=ray", f"hardware.cluster={address}"
        with started("claw.run", *settings, *toys.waiting(2, tmp_path / "killed"), until=" 2/8") as (process, _, _):
            below = psutil.Process(cluster.pid).children(recursive=True)
            servers = [one for one in below if "-P" in command_of(one)]
            nodes = {one.parent().environ()["RAY_RAYLET_PID"] for one in servers}
            assert (len(servers), len(nodes)) == (6, 2)
            for victim in (descendant(cluster, "serve-env"), descendant(cluster, "serve", "--enable-lora")):
                victim.kill()
            (tmp_path / "killed").touch()
            output = process.stdout.read()
            assert process.wait() == 0, output
        assert_gone(servers)
    assert all(f"{name} has died" in output for name in ("vLLM", "The environment server"))
    metrics = RunFolder(tmp_path / "run").metrics()
    assert not any("failed" in key for row in metrics for key in row)
    assert any("train/logprob_gap" in row for row in metrics)
    assert all(row.get("train/logprob_gap", 0) < 1e-4 < row["train/grad_norm"] for row in metrics[1:])


def test_a_server_on_a_cluster_does_not_outlive_a_killed_run(arguments, tmp_path, monkeypatch):
    with two_nodes(tmp_path / "home", monkeypatch) as (cluster, address):
        with started("claw.run", *arguments, f"hardware.cluster={address}", "steps=999", until="  1/999"):
            server = descendant(cluster, "serve-env")
        assert_gone([server])


def test_a_local_cluster_is_started_and_a_server_gets_the_hubs_variables_and_a_copy_of_a_folder(tmp_path):
    (tmp_path / "weights").write_bytes(b"0123456789")
    program = f"""
import os
from pathlib import Path
from claw.runtime import cluster, placement
cluster.PIECE_BYTES = 4
with cluster.connected("local") as ray:
    os.environ["HF_HUB_OFFLINE"] = "yes"  # the cluster has started without it, as another machine would
    script = "import os, time; print(os.environ.get('HF_HUB_OFFLINE')); time.sleep(99)"
    process = cluster.Cluster(Path(), ray).start(placement.Launch("idle", [placement.PYTHON, "-c", script]))
    while process.log_tail().endswith(":\\n"):
        pass
    print(process.log_tail())
    copy = Path(process.receive(Path({str(tmp_path)!r})))
    print(process.host, copy != Path({str(tmp_path)!r}), (copy / "weights").read_text())
    process.discard(str(copy))
    print(copy.exists(), process.running())
    process.stop()
"""
    shown = subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.PIPE, text=True).stdout
    assert shown.split()[-6:] == ["yes", "127.0.0.1", "True", "0123456789", "False", "True"]


def test_a_sweep_runs_on_ray(arguments, env_url, tmp_path):
    settings = *arguments, f"env.url={env_url}", "steps=1", "seed=0,1", "hydra/launcher=ray"
    subprocess.run([sys.executable, "-m", "claw.run", "-m", *settings], check=True)
    assert [RunFolder(tmp_path / "run" / f"seed={seed}").summary()["status"] for seed in (0, 1)] == ["finished"] * 2

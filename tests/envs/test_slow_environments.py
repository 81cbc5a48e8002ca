"""Environments that are slow to reset, do not replay, or hold something costly."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import ClassVar

import pytest

import toys
from claw.config.commands import ServerConfig
from claw.config.compose import compose
from claw.config.schema import EnvConfig, Split
from claw.envs.hosting import registry
from claw.envs.hosting.client import RemoteEnvs
from claw.envs.hosting.pool import EnvPool
from claw.errors import ClawError
from claw.records import Failure
from claw.rollouts import RolloutEngine
from claw.runtime.placement import ThisMachine
from claw.sources.tasks import Tasks


class SlowToBuild(toys.Counter):
    building: ClassVar = threading.Event()
    may_finish: ClassVar = threading.Event()

    def __init__(self):
        self.building.set()
        assert self.may_finish.wait(20)


def test_listed_tasks_are_split_and_drawn_without_a_reset(tmp_path):
    listing = registry.check("toys.Costly", {"log": str(tmp_path / "log")})
    tasks = Tasks(listing, starts=None, config=compose(["run_dir=."]))
    trained = [task for step in range(20) for task in tasks.training(step)]
    assert {tasks.side_of(task) for task in trained} == {Split.train}
    assert tasks.evaluation and not {task.content for task in trained} & {task.content for task in tasks.evaluation}
    assert all(task.content == f"task {task.seed % 50}" for task in trained)


def test_a_resource_is_opened_once_and_closed_with_the_server_and_no_action_is_made_twice(tmp_path):
    log = tmp_path / "log"
    config = EnvConfig("toys.Costly", "costly", options={"log": str(log)})
    with closing(RemoteEnvs(config, ThisMachine(tmp_path))) as envs:
        envs.reset({0: 0, 1: 1})
        envs.step({0: "first"})
        assert isinstance(envs.step({0: "raise"})[0], Failure)
        envs.reset({0: 2})
    assert log.read_text().split() == ["opened", "reset", "reset", "first", "raise", "reset", "closed"]


def test_an_environment_that_does_not_replay_is_never_in_lockstep(arguments, env_url, monkeypatch):
    monkeypatch.setattr(toys.Queue, "replays", False)
    monkeypatch.setattr(toys.Queue, "ended", threading.Event())
    queue = "env=custom", *toys.playing("Queue"), f"env.url={env_url}", "sampling.max_tokens=1", "env.max_turns=3"
    with RolloutEngine(*arguments, *queue) as engine:
        trajectories = engine.run([{"turns": 1, "waits": True}, {"turns": 3}])
    assert [one.ending for one in trajectories] == ["done", "done"]


def test_a_search_is_refused_where_nothing_replays(open_loop, monkeypatch):
    monkeypatch.setattr(toys.Dice, "replays", False)
    source = open_loop(*toys.playing("Dice")).source
    with pytest.raises(ClawError, match="env=Dice cannot"):
        source.play_on([[(source.tasks.evaluation[0], ())]], "first", 0, 1.0)


def test_one_that_is_slow_to_build_delays_no_other():
    pool = EnvPool(ServerConfig(envs={"slow": f"{__name__}.SlowToBuild"}))
    with ThreadPoolExecutor(1) as threads:
        slow = threads.submit(pool.create, {"slow": {"env_name": "slow"}})
        SlowToBuild.building.wait(20)
        pool.create({"quick": {"env_name": "bandit"}})
        SlowToBuild.may_finish.set()
    assert isinstance(slow.result()["slow"], SlowToBuild)
    assert list(pool.slots) == ["quick", "slow"]

"""Injects faults into real runs at random moments, and checks that nothing was lost, done twice or left behind."""

import argparse
import json
import random
import signal
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil

from claw.results.folder import RunFolder
from faults.commands import Command, chat_settings, free_port, left_behind, tiny_run, wait_for
from faults.users import Users

Faults = dict[str, Callable[[], object]]
Results = dict[str, object]


def fill_disk(run: Command) -> None:
    """From now on, no write to a file succeeds. The run must stop by itself."""
    psutil.Process(run.process.pid).rlimit(psutil.RLIMIT_FSIZE, (0, 0))
    wait_for(lambda: not run.running(), "the end of a run that cannot write")


def kill(run: Command) -> None:
    run.process.kill()
    run.process.wait()


def inject(run: Command, faults: Faults, count: int, luck: random.Random) -> Results:
    names = list(islice(cycle(faults), count))
    luck.shuffle(names)
    for name in names:
        run.progress()
        time.sleep(luck.uniform(0, 1))
        print(f"  {name}", flush=True)
        faults[name]()
    run.progress()
    return {"faults": dict(Counter(names)), "starts": run.starts}


def training(folder: Path, count: int, luck: random.Random) -> tuple[Results, list[str]]:
    settings = (
        "train.tasks_per_step=3",
        "eval.episodes=4",
        "eval.every=4",
        "checkpoint.every=3",
        f"seed={luck.randrange(99)}",
    )
    run = Command(*tiny_run(folder, "shaken", *settings, "steps=null"))

    def kill_twice() -> None:
        kill(run)
        run.start()
        time.sleep(luck.uniform(0, 12))
        kill(run)

    faults: Faults = {
        "kill the run": lambda: kill(run),
        "kill the environment server": lambda: run.child("serve-env").kill(),
        "drop the server's connections": lambda: run.child("serve-env").send_signal(signal.SIGUSR1),
        "drop the run's connections": lambda: run.process.send_signal(signal.SIGUSR1),
        "fill the disk": lambda: fill_disk(run),
        "kill the run, and again as it starts": kill_twice,
    }
    results = inject(run, faults, count, luck)
    run.end()
    shaken, calm = RunFolder(folder / "shaken"), RunFolder(folder / "calm")
    steps = shaken.summary()["step"]
    Command(*tiny_run(folder, "calm", *settings, f"steps={steps}")).finish()
    weights = [(one.adapter / "adapter_model.safetensors").read_bytes() for one in (shaken, calm)]
    episodes = [[row for row in one.episodes() if row["kind"] == "train"] for one in (shaken, calm)]
    checks = {
        "the weights differ from an undisturbed run's": weights[0] != weights[1],
        "the episodes differ from an undisturbed run's": episodes[0] != episodes[1],
        "a step is missing or logged twice": [row["step"] for row in shaken.metrics()] != list(range(steps + 1)),
    }
    return results | {"steps": steps}, _problems(checks, run)


def chat(folder: Path, count: int, luck: random.Random, engine: str) -> tuple[Results, list[str]]:
    port, judge_port = free_port(), free_port()
    judge = Command("faults.judge", str(judge_port))
    run = Command(
        *tiny_run(folder, engine, f"engine={engine}", *chat_settings(port, judge_port), "train.tasks_per_step=4")
    )
    users = Users(port, clients=4, pause_s=0.3)

    def kill_judge() -> None:
        kill(judge)
        time.sleep(luck.uniform(0, 3))
        judge.start()

    faults: Faults = {
        "kill the run": lambda: kill(run),
        "kill the judge": kill_judge,
        "drop the run's connections": lambda: run.process.send_signal(signal.SIGUSR1),
        "fill the disk": lambda: fill_disk(run),
    }
    results = inject(run, {"kill vLLM": lambda: run.child("serve").kill()} if engine == "vllm" else faults, count, luck)
    users.leave()
    run.end()
    judge.end()
    with closing(sqlite3.connect(folder / engine / "chat.db")) as database:
        turns = database.execute("SELECT id, completion_id, coalesce(reason, state) FROM turns").fetchall()
        sound = database.execute("PRAGMA integrity_check").fetchone() == ("ok",)
    learnt = [row["task"] for row in RunFolder(folder / engine).episodes() if row["turns"][0]["skipped"] is None]
    checks = {
        "the database is damaged": not sound,
        "an acknowledged turn is lost": bool(set(users.acknowledged) - {turn[1] for turn in turns}),
        "a turn is trained twice, or is called trained and was not": sorted(learnt)
        != [t[0] for t in sorted(turns) if t[2] == "trained"],
    }
    counts = {"acknowledged": len(users.acknowledged), "turns": dict(Counter(turn[2] for turn in turns))}
    return results | counts, _problems(checks, run)


def _problems(checks: dict[str, bool], run: Command) -> list[str]:
    output = "".join(run.lines)
    crash = (
        [f"the run showed a traceback:\n{output[output.index('Traceback') :][:6000]}"] if "Traceback" in output else []
    )
    return [problem for problem, found in checks.items() if found] + crash


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="decides the faults' order and their delays")
    for name, default in {"training": 24, "chat": 24, "vllm": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, metavar="FAULTS", help=f"default {default}")
    options, problems = parser.parse_args(), []
    scenes: dict[str, Callable[..., Any]] = {
        "training": training,
        "chat": partial(chat, engine="transformers"),
        "vllm": partial(chat, engine="vllm"),
    }
    with tempfile.TemporaryDirectory() as folder:
        try:
            for name, scene in scenes.items():
                if count := getattr(options, name):
                    print(name, flush=True)
                    results, found = scene(Path(folder), count, random.Random(f"{options.seed} {name}"))
                    print(json.dumps(results | {"problems": len(found)}), flush=True)
                    problems += [f"{name}: {problem}" for problem in found]
        finally:
            for process in left_behind():
                with suppress(psutil.Error):
                    problems.append(f"left behind: {' '.join(process.cmdline())}")
                    process.kill()
    sys.exit("FAILED:\n" + "\n".join(problems) if problems else None)


main()

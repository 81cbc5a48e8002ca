"""The commands that end by themselves, and `claw serve`. The job is a file of tasks, and a run that grows with it."""

from pathlib import Path

import claw
from bench.endpoint_load import served
from bench.growth.scene import Scene
from claw.cli import COMMANDS

ROWS_PER_UNIT = 5


def on_a_task_file(scene: Scene) -> None:
    def command(name: str, *arguments: str) -> None:
        with scene.timed(f"claw {name}"):
            COMMANDS[name](list(arguments))

    rows = ROWS_PER_UNIT * scene.size
    lines = (f"Push box {number},{('left', 'right')[number % 2]}\n" for number in range(rows))
    Path("tasks.csv").write_text("question,answer\n" + "".join(lines))
    scored = f"eval.episodes={rows // 10}"
    tasks = *scene.settings, "env=qa", "env.tasks=tasks.csv", scored

    command("check", *tasks)
    command("run", *tasks, "train.min_steps=0", "eval.every=1000000", "run_dir=imitated")
    with scene.timed("claw.train"):
        claw.train(*tasks, "method=rl", f"steps={scene.size // 20}", "eval.every=1000000", "run_dir=played")
    command("resume", "played", f"steps={scene.size // 10}")
    command("eval", "played", "checkpoint=base,final")
    command("report", "played", "imitated")
    command("export", "played")
    command("train-rm", "played", "epochs=1", f"model.path={scene.model}")
    with served("played") as client, scene.timed("claw serve"):
        for number in range(scene.size // 4):
            client.chat.completions.create(model="policy", messages=[{"role": "user", "content": f"Push {number}"}])

"""Times each command and route on a small job, and on one ten times as large. Fails if a time grows much more."""

import argparse
import io
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from pathlib import Path

import tiny
from bench.growth import commands, servers
from bench.growth.scene import Scene

SCENES = {
    "commands": commands.on_a_task_file,
    "environments": servers.environments,
    "reward_model": servers.reward_model,
    "chat": servers.chat,
    "agents": servers.agents,
}
FACTOR = 10
MAX_GROWTH = 1.5 * FACTOR  # leaves room for noise
SHORTEST_S = 0.1  # below this, a ratio is mostly noise


def seconds(name: str, size: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder), redirect_stdout(io.StringIO()):
        scene = Scene(size, tiny.make_model(Path(folder, "model"), max_position_embeddings=32768))
        SCENES[name](scene)
    return scene.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="*", default=list(SCENES), help=", ".join(SCENES))
    parser.add_argument("--size", type=int, default=200, help="of the small job")
    arguments = parser.parse_args()
    too_steep = []
    print("what,small_s,large_s,growth")
    for name in arguments.scenes:
        seconds(name, 40)  # imports are no part of the job
        small = seconds(name, arguments.size)
        large = seconds(name, FACTOR * arguments.size)
        for what in small:
            growth = large[what] / small[what]
            print(f"{what},{small[what]:.3f},{large[what]:.3f},{growth:.1f}", flush=True)
            if growth > MAX_GROWTH and large[what] > SHORTEST_S:
                too_steep.append(what)
    if too_steep:
        sys.exit(f"These grow faster than their job: {', '.join(too_steep)}.")


main()

"""Small environments, most of them with a fault to inject."""

import os
import sys
import threading
import time
import uuid
import zlib
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from claw.config.commands import ServerConfig
from claw.envs import Environment, Observation, Transition, shared
from claw.envs.hosting.pool import EnvPool
from claw.envs.hosting.server import create_app
from claw.envs.sokoban import Sokoban
from claw.rewards.env import EnvScorer

RELEASE, MEETING = threading.Event(), threading.Barrier(3)


class Counter(Environment):
    """Counts its steps, and misbehaves when the reply says so."""

    system_prompt = "Count."

    def reset(self, seed):
        self.count = 0
        return Observation(f"task {seed}")

    def step(self, reply):
        self.count += 1
        if reply == "raise":
            raise RuntimeError("broken")
        if reply == "hang":
            RELEASE.wait(20)
        if reply == "meet":
            MEETING.wait(20)
        info = {"odd": object()} if reply == "odd" else {}
        return Transition(
            Observation(str(self.count)), float("nan") if reply == "nan" else 1.0, reply == "end", info=info
        )


@dataclass
class Flaky(Sokoban):
    """Raises after it has moved, at the steps that a test lists."""

    steps: ClassVar = []
    fail_at: ClassVar = set()

    def step(self, reply):
        result = super().step(reply)
        self.steps.append(reply)
        if len(self.steps) in self.fail_at:
            raise RuntimeError("a passing fault")
        return result


@dataclass
class Equipped(Sokoban):
    """Gives its tools only at the reset."""

    def reset(self, seed):
        return Observation(f"task {seed}", tools=[{"type": "function", "function": {"name": "look"}}])

    def step(self, reply):
        return Transition(Observation("Go on."), 0.0, done=False)


@dataclass
class Constant(Sokoban):
    def step(self, reply):
        return Transition(self._observe(), 0.5, done=True)


@dataclass
class Exam(Sokoban):
    """Ten tasks: four are solved by any reply, and two are too long to read."""

    def reset(self, seed):
        self.task = seed % 10
        return Observation(f"task {self.task}" + " z" * 500 * (self.task >= 8))

    def step(self, reply):
        return Transition(Observation("over"), float(self.task < 4), done=True, success=self.task < 4)


@dataclass
class Copy(Sokoban):
    """Name the direction shown. No constant reply gets over a quarter."""

    def reset(self, seed):
        self.answer = ("up", "down", "left", "right")[seed % 4]
        return Observation(self.answer, ("up", "down", "left", "right"), "I move ")

    def step(self, reply):
        right = reply.endswith(self.answer)
        return Transition(Observation("over"), float(right), done=True, success=right)


@dataclass
class Opposite(Copy):
    """Say the other of two directions, in a free-form reply."""

    def reset(self, seed):
        shown, self.answer = ("up", "down") if seed % 2 else ("down", "up")
        return Observation("", prefill=f"I move {shown}")


@dataclass
class Lefty(Sokoban):
    """Left wins, whatever the task."""

    def reset(self, seed):
        return Observation(f"task {seed % 1000:03}", ("up", "down", "left", "right"), "I move ")

    def step(self, reply):
        return Transition(Observation("over"), float(won := reply.endswith("left")), done=True, success=won)


@dataclass
class Fatal(Sokoban):
    """Takes its process down, if that is not the run's own."""

    def reset(self, seed):
        if "pytest" not in sys.modules:
            print("Going down", flush=True)
            os._exit(1)
        return super().reset(seed)


@dataclass
class Poisoned(Sokoban):
    """Two moves win. On the second, the task with the seed 0 freezes its process, or ends it."""

    crashes: bool = False

    def reset(self, seed):
        self.seed, self.moves = seed, 0
        return Observation(f"task {seed}")

    def step(self, reply):
        self.moves += 1
        if (self.seed, self.moves) == (0, 2):
            os._exit(1) if self.crashes else 9**9 ** (7 + self.moves)
        return Transition(Observation(f"move {self.moves}"), 1.0, done=self.moves == 2, success=self.moves == 2)


@dataclass
class Straggler(Copy):
    """The first step that anyone takes in training waits until a test lets it go."""

    gate: ClassVar = threading.Event()
    held: ClassVar = threading.Semaphore(0)

    def step(self, reply):
        if self.held.acquire(blocking=False):
            self.gate.wait(60)
        return replace(super().step(reply), info={"verdict": 1})


@dataclass
class Chatty(Sokoban):
    def step(self, reply):
        self.tries = getattr(self, "tries", 0) + 1
        return Transition(Observation(f"No. {self.tries}", ("a", "b")), 0.0, done=False)


@dataclass
class Unseeded(Sokoban):
    def reset(self, seed):
        return Observation(uuid.uuid4().hex)


@dataclass
class Dice(Copy):
    def step(self, reply):
        return Transition(Observation(uuid.uuid4().hex), 0.0, done=True)

    def reset(self, seed):
        return Observation("Throw.", key=str(seed))


class Queue(Environment):
    """Takes `turns` turns. One that `waits` does not move until another has ended."""

    playing: ClassVar = set()
    most, ended = 0, threading.Event()

    def __init__(self, **_):
        self.system_prompt = "Wait."

    def reset(self, seed):
        return self.start({"turns": 1 + seed % 3})

    def start(self, task):
        self.task, self.turns = task, 0
        self.playing.add(self)
        Queue.most = max(Queue.most, len(self.playing))
        return Observation("go" + " z" * task.get("padding", 0))

    def step(self, reply):
        if self.task.get("waits") and not self.ended.wait(20):
            raise TimeoutError
        time.sleep(self.task.get("sleeps", 0))
        self.turns += 1
        if done := self.turns == self.task["turns"]:
            self.playing.remove(self)
            self.ended.set()
        return Transition(Observation(f"got {reply}"), float(done), done, done)


@dataclass
class Rambling(Sokoban):
    """Never ends, and says something new at each turn."""

    def reset(self, seed):
        self.said = seed
        return Observation(f"task {seed}")

    def step(self, reply):
        self.said = zlib.crc32(f"{self.said} {reply}".encode())
        return Transition(Observation(f"{self.said:010d}"), 0.0, False)


@contextmanager
def logged(file):
    with Path(file).open("a", buffering=1) as log:
        log.write("opened\n")
        yield log
        log.write("closed\n")


@dataclass
class Costly(Environment):
    """Writes what happens to it into a file that all its instances share."""

    log: str = ""

    replays = False

    def __post_init__(self):
        self._stack = ExitStack()
        self._log = self._stack.enter_context(shared(logged, self.log))

    def task_keys(self):
        return [f"task {number}" for number in range(50)]

    def reset(self, seed):
        self._log.write("reset\n")
        return Observation("Go.", key=self.task_keys()[seed % 50])

    def step(self, reply):
        self._log.write(f"{reply}\n")
        if reply == "raise":
            raise RuntimeError("broken")
        return Transition(Observation("Go on."), 0.0, done=False)

    def close(self):
        self._stack.close()


KINDS = (Counter, Flaky, Constant, Exam, Copy, Opposite, Lefty, Straggler, Chatty, Unseeded, Dice, Queue, Rambling)
KINDS += (Equipped,)
TOYS = {kind.__name__: f"{kind.__module__}.{kind.__name__}" for kind in KINDS}


class Climb:
    """An environment to rLLM's interface, with objects for observations and actions."""

    @staticmethod
    def from_dict(arguments):
        env = Climb()
        env.top, env.scale = arguments["task"]["top"], arguments["scale"]
        return env

    def reset(self):
        self.height = 0
        return {"height": 0}, {}

    def step(self, action):
        self.height += action["by"]
        return {"height": self.height}, 0.25, self.height >= self.top, {"note": "up"}

    def compute_final_reward(self):
        return self.scale * self.height


def toy_server(**settings):
    return create_app(EnvPool(ServerConfig(**{"envs": TOYS, "timeout_s": 30} | settings)))


def first_texts(source, tasks):
    return [start.text for start in source.envs.starts([task.seed for task in tasks])]


def playing(name):
    return f"env._target_={TOYS[name]}", f"env.name={name}"


@dataclass
class CrashingScorer(EnvScorer):
    """Raises at step 2 of the job that the file CRASH_FILE names."""

    def score(self, groups):
        marker = Path(os.environ["CRASH_FILE"])
        version = groups[0].episodes[0].turns[0].completion.version
        if version == 1 and marker.exists() and marker.read_text() in " ".join(sys.argv):
            raise RuntimeError("an injected crash")
        super().score(groups)


@dataclass
class WaitingScorer(EnvScorer):
    """Holds the run at a version until a file exists, so that a test can never come too late to kill something."""

    version: int = 0
    until: str = ""

    def score(self, groups):
        while groups[0].episodes[0].turns[0].completion.version >= self.version and not Path(self.until).exists():
            time.sleep(0.05)
        super().score(groups)


def waiting(version, until):
    return "reward._target_=toys.WaitingScorer", f"+reward.version={version}", f"+reward.until={until}"


def by_length(messages, scale=1):
    """A reward function, which also misbehaves when the last reply says so."""
    reply = [message["content"] for message in messages if message["role"] == "assistant"][-1]
    if reply == "raise":
        raise RuntimeError("broken")
    return {"nan": float("nan"), "text": "1", "none": None}.get(reply, {"reward": scale * len(reply), "hint": "Go on."})


def turning_harmful(groups, method):
    """A rule for advantages that rewards success up to some version, and failure after it."""
    for episode in (episode for group in groups for episode in group.episodes):
        sign = 1 if episode.turns[0].completion.version < method.options["after"] else -1
        episode.turns[0].advantage = sign * (1 if episode.success else -1)


def flat_loss(student, targets, signals, method):
    return 0 * targets.sampled(student) + method.options["value"]


class Keyless(Environment):
    """Two turns, and no keys."""

    def reset(self, seed):
        self.task, self.turn = seed % 600, 0
        return Observation(f"{self.task} up")

    def step(self, reply):
        self.turn += 1
        return Transition(Observation(f"{self.task} down"), 0.0, self.turn == 2)

    def reference_reply(self):
        return "left"

    def test_seeds(self):
        return range(0, 600, 10)

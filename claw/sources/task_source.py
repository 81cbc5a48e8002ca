"""Hands out tasks, and has each played several times: a step at a time, or ahead of the learner (train.max_lag)."""

import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from queue import Empty, SimpleQueue

from claw.components import Components
from claw.config.schema import Config
from claw.records import Group, Metrics
from claw.rewards.scorer import ScoringInterrupted
from claw.sources.buffer import Buffer
from claw.sources.source import Source
from claw.sources.tasks import Task, TaskSet

POLL_S = 0.1
MAX_BATCHES_SEEN = 4  # after this many, a step trains on what it has, so that a lack of signal is reported

Play = Callable[[], list[Group] | None]


class TaskSource(Source):
    """The base of the sources whose tasks claw chooses."""

    tasks: TaskSet

    def __init__(self, components: Components, parallel: int) -> None:
        super().__init__(components)
        self._parallel = parallel
        self._prefetcher: Prefetcher | None = None

    @abstractmethod
    def play(self, tasks: Sequence[Task], size: int, label: object, evaluated: int | None = None) -> list[Group] | None:
        """A scored group for each task, or None after a stop was asked for. Several threads may call it at once.

        `label` decides the samples. `evaluated` is the version under evaluation, and None in training.
        """

    def split_digest(self) -> str | None:
        return self.tasks.digest() if hasattr(self, "tasks") else None

    def collect(self, step: int) -> list[Group] | None:
        """With no lag, a step's tasks are played together and in a fixed order. With lag, each has its own pace."""
        try:
            if not self.config.train.max_lag:
                return self._play_step(step)
            if self._prefetcher is None:
                self._prefetcher = Prefetcher(self._plays(step), self.config, self._parallel)
                self.components.stack.callback(self._prefetcher.close)
            return self._prefetcher.take(step, self.interrupted)
        except ScoringInterrupted:
            return None

    def choose_version(self, step: int, groups: Sequence[Group]) -> tuple[int, Metrics]:
        return step, {"time/sampler_idle": self._prefetcher.idle_s()} if self._prefetcher else {}

    def end_step(self, step: int) -> None:
        if self._prefetcher and step != self.config.steps:
            self._prefetcher.release_batch()

    def evaluate(self, version: int) -> list[Group]:
        groups = self.play(self.tasks.evaluation, self.config.eval.episodes_per_task, "evaluation", version)
        if groups is None:
            raise KeyboardInterrupt  # half an evaluation is no result, so the run stays at its last checkpoint
        return groups

    def _play_step(self, step: int) -> list[Group] | None:
        """With dynamic sampling, further batches are played until enough groups teach something."""
        size, rounds = self.config.train.episodes_per_task, self.config.method.dynamic_sampling
        if not rounds:
            return self.play(self.tasks.training(step), size, step)
        buffer = Buffer(self.config, step)
        for round_ in range(1 + rounds):
            if (groups := self.play(self.tasks.training(step, round_), size, (step, round_))) is None:
                return None
            for group in groups:
                buffer.add(group)
            if buffer.full:
                break
        return buffer.batch()

    def _plays(self, first: int) -> Iterator[Play]:
        for step in count(first):
            for place, task in enumerate(self.tasks.training(step)):
                yield partial(self.play, [task], self.config.train.episodes_per_task, (step, place))


class Prefetcher:
    """Plays groups in threads while the learner trains, in a fixed number of slots.

    A group holds its slot until the version that learned from it is served, or frees it at once if it teaches nothing.
    """

    def __init__(self, plays: Iterator[Play], config: Config, parallel: int) -> None:
        self._plays, self._config = plays, config
        slots = (1 + config.train.max_lag) * config.train.tasks_per_step
        self._slots, self._in_training = threading.Semaphore(slots), 0
        self._finished: SimpleQueue[Group | BaseException] = SimpleQueue()
        self._next_lock, self._count_lock, self._closed = threading.Lock(), threading.Lock(), False
        self._playing, self._idle_s, self._idle_since = 0, 0.0, time.monotonic()
        self._workers = min(slots, max(1, parallel // config.train.episodes_per_task))
        for _ in range(self._workers):
            threading.Thread(target=self._work, daemon=True).start()

    def take(self, step: int, interrupted: Callable[[], bool]) -> list[Group] | None:
        """A step's groups, in the order that they ended. Those that teach nothing come along, to be counted."""
        buffer = Buffer(self._config, step)
        most_batches = max(MAX_BATCHES_SEEN, 1 + self._config.method.dynamic_sampling)
        while not buffer.full and len(buffer.groups) < most_batches * buffer.size:
            try:
                found = self._finished.get(timeout=POLL_S)
            except Empty:
                if interrupted() and not self._playing:
                    return None
                continue
            if isinstance(found, BaseException):
                raise found
            if not buffer.add(found):
                self._slots.release()
        self._in_training += len(buffer.useful)
        return buffer.batch()

    def release_batch(self) -> None:
        for _ in range(self._in_training):
            self._slots.release()
        self._in_training = 0

    def idle_s(self) -> float:
        """Returns the seconds in which nothing was being played, since the last call."""
        self._count(0)
        with self._count_lock:
            idle_s, self._idle_s = self._idle_s, 0.0
        return idle_s

    def close(self) -> None:
        """What is under way is not waited for. It fails once the engine and the servers have gone."""
        self._closed = True
        self._slots.release(self._workers)

    def _work(self) -> None:
        try:
            while self._slots.acquire() and not self._closed:
                with self._next_lock:
                    play = next(self._plays)
                self._count(1)
                groups = play()
                for group in groups or ():
                    self._finished.put(group)
                self._count(-1)
        except BaseException as error:
            self._finished.put(error)

    def _count(self, change: int) -> None:
        with self._count_lock:
            now = time.monotonic()
            self._idle_s += 0 if self._playing else now - self._idle_since
            self._playing, self._idle_since = self._playing + change, now

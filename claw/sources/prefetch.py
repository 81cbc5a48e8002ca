"""Plays groups while the learner steps.

A group holds one of a fixed number of places, from its beginning until the version that learnt from it is served.
Workers wait for a place, and the loop's thread waits for a batch. A group that can teach nothing gives its place up.
"""

import threading
import time
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue

from claw.config.schema import Config
from claw.learn.advantages import teaches
from claw.records import Group, turns_of

POLL_S = 0.1
MOST_BATCHES_SEEN = 4  # then a step goes with what it has, so that a run with no signal can say so

Play = Callable[[], list[Group] | None]


class Prefetcher:
    def __init__(self, plays: Iterator[Play], config: Config) -> None:
        self._plays, self._method, self._train = plays, config.method, config.train
        places = (1 + config.train.max_lag) * config.train.tasks_per_step
        self._places, self._in_training = threading.Semaphore(places), 0
        self._finished: SimpleQueue[Group | BaseException] = SimpleQueue()
        self._drawing, self._counting, self._closed = threading.Lock(), threading.Lock(), False
        self._playing, self._idle_s, self._idle_since = 0, 0.0, time.monotonic()
        self._workers = min(places, max(1, config.env.parallel // config.train.episodes_per_task))
        for _ in range(self._workers):
            threading.Thread(target=self._work, daemon=True).start()

    def take(self, step: int, interrupted: Callable[[], bool]) -> list[Group] | None:
        """A step's groups, in the order that they ended. Those that teach nothing come along, to be counted."""
        groups: list[Group] = []
        while self._in_training < (size := self._train.tasks_per_step) and len(groups) < MOST_BATCHES_SEEN * size:
            try:
                found = self._finished.get(timeout=POLL_S)
            except Empty:
                if interrupted() and not self._playing:
                    return None
                continue
            if isinstance(found, BaseException):
                raise found
            for turn in turns_of([found]):
                if step - 1 - turn.completion.version > self._train.max_lag:
                    turn.skipped = turn.skipped or "too_old"
            groups.append(found)
            if teaches(found, self._method):
                self._in_training += 1
            else:
                self._places.release()
        return groups

    def served(self) -> None:
        for _ in range(self._in_training):
            self._places.release()
        self._in_training = 0

    def idle_s(self) -> float:
        """For how long nothing was being played, since this was last asked."""
        self._count(0)
        with self._counting:
            idle_s, self._idle_s = self._idle_s, 0.0
        return idle_s

    def close(self) -> None:
        """What is under way is not waited for. It fails once the engine and the servers have gone."""
        self._closed = True
        self._places.release(self._workers)

    def _work(self) -> None:
        try:
            while self._places.acquire() and not self._closed:
                with self._drawing:
                    play = next(self._plays)
                self._count(1)
                groups = play()
                for group in groups or ():
                    self._finished.put(group)
                self._count(-1)
        except BaseException as error:
            self._finished.put(error)

    def _count(self, change: int) -> None:
        with self._counting:
            now = time.monotonic()
            self._idle_s += 0 if self._playing else now - self._idle_since
            self._playing, self._idle_since = self._playing + change, now

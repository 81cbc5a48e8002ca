"""Decides when a chat's judged turns make a batch: when it is full, has waited long enough, or would grow too old."""

import time

from claw.chat.storage.store import Store
from claw.config.schema import Config
from claw.config.sources import ChatConfig
from claw.records import Group, episodes_of, turns_of
from claw.sources.buffer import Buffer


class FeedbackBatches:
    def __init__(self, config: Config, store: Store) -> None:
        self._config = config
        self._store = store
        self._chat = config.env_as(ChatConfig)
        self._waiting_since: float | None = None  # when the oldest turn in the queue was first seen

    def ready(self, step: int) -> int:
        """Counts the queued groups that this step can learn from."""
        return len(Buffer(self._config, step, self._store.queue()).useful)

    def due_in_s(self) -> float | None:
        """The seconds until a batch is trained on even if it is not full."""
        if self._waiting_since is None:
            return None
        return max(0.0, self._waiting_since + self._chat.max_wait_s - time.monotonic())

    def take(self, step: int, other_work_waits: bool) -> list[Group]:
        """Claims the next batch, or returns [] if none is due. Other work would use up a step, and so age the turns."""
        with self._store.transaction():
            buffer = Buffer(self._config, step, self._store.queue())
            self._waiting_since = (self._waiting_since or time.monotonic()) if buffer.groups else None
            oldest = max((turn.lag(step) for turn in turns_of(buffer.useful)), default=-1)
            last_chance = oldest == self._config.train.max_lag and other_work_waits
            if not (buffer.full or last_chance or self.due_in_s() == 0):
                return []
            self._waiting_since = None
            for episode in episodes_of(buffer.useless):
                self._store.skip(episode.task, episode.turns[0].skipped or "no_signal")
            return self._store.claim([episode.task for episode in episodes_of(buffer.useful[: buffer.size])], step)

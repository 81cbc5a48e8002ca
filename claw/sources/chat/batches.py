"""Decides when the judged turns make a batch, and which of them."""

import time
from collections import defaultdict

from claw.config.schema import Config
from claw.records import Turn
from claw.sources.chat.store import Row, Store, candidate_set_of


class Batches:
    def __init__(self, store: Store, config: Config) -> None:
        self._store, self._method, self._chat = store, config.method, config.env
        self.size, self._max_lag = config.train.tasks_per_step, config.train.max_lag
        self._since: float | None = None  # when the oldest turn in the queue was first seen

    def ready(self) -> int:
        return sum(map(self._teaches, _grouped(self._store.queue())))

    def seconds_left(self) -> float | None:
        """Until a batch that is not full is trained on."""
        return None if self._since is None else max(0.0, self._since + self._chat.max_wait_s - time.monotonic())

    def take(self, step: int) -> dict[int, Turn]:
        """Nothing until a batch is due. A turn without a signal never takes a place in it."""
        with self._store.transaction():
            queue = self._store.queue()
            self._since = (self._since or time.monotonic()) if queue else None
            old = {row["id"] for row in queue if step - 1 - row["created_step"] > self._max_lag}
            useful = list(filter(self._teaches, _grouped([row for row in queue if row["id"] not in old])))
            if len(useful) < self.size and self.seconds_left() != 0:
                return {}
            self._since = None
            self._store.skip(old, "too_old")
            self._store.skip({row["id"] for row in queue} - old - {*_ids(useful)}, "no_signal")
            return self._store.claim(_ids(useful[: self.size]), step)

    def _teaches(self, group: list[Row]) -> bool:
        judged, hinted = (any(row[name] for row in group) for name in ("verdict", "hint"))
        return self._method.learns_from(len({row["score"] for row in group}) > 1, judged, hinted)


def _grouped(rows: list[Row]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[candidate_set_of(row) or row["id"]].append(row)
    return list(groups.values())


def _ids(groups: list[list[Row]]) -> list[int]:
    return [row["id"] for group in groups for row in group]

"""Judges turns in the background, as soon as they have a next state. The database is its queue."""

import threading
from collections import defaultdict
from collections.abc import Callable

from claw.chat.store import Store
from claw.records import Ending, Episode, Group, Turn
from claw.rewards.scorer import Needs, Scorer

AT_ONCE = 16
POLL_S = 0.1


def groups_of(turns: dict[int, Turn]) -> list[Group]:
    """A turn that stands alone has its verdict as all of its advantage."""
    groups = defaultdict(list)
    for id_, turn in turns.items():
        outcome = turn.reward if turn.info["contest"] else turn.verdict or 0
        episode = Episode(id_, [turn], Ending.DONE, turn.verdict == 1, outcome, measures=turn.info["measures"])
        groups[turn.info["contest"] or id_].append(episode)
    return list(map(Group, groups.values()))


class Judging:
    def __init__(self, store: Store, scorer: Scorer, on_failure: Callable[[Exception], None]) -> None:
        self._store, self._scorer, self._on_failure = store, scorer, on_failure
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """A judge that hangs is not waited for. Its turns are judged after the next start."""
        self._closed.set()
        self._thread.join(timeout=10)

    def _work(self) -> None:
        try:
            while not self._closed.wait(POLL_S):
                if turns := self._store.unjudged(AT_ONCE):
                    self._judge(turns)
        except Exception as error:
            self._on_failure(error)

    def _judge(self, turns: dict[int, Turn]) -> None:
        self._scorer.score(groups_of(turns))
        with self._store.transaction():
            for id_, turn in turns.items():
                if turn.verdict is None and turn.reward and self._scorer.needs is not Needs.siblings:
                    turn.verdict = 1 if turn.reward > 0 else -1  # there is nothing to compare the score with
                self._store.judge(id_, turn)

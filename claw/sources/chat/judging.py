"""Judges turns in the background, as soon as they have a next state. The database is its queue."""

import threading
from collections.abc import Callable
from copy import deepcopy

from claw.errors import ClawError, first_line
from claw.records import Episode, Failure, Group, episodes_of
from claw.results.health import FailureWarnings
from claw.rewards.scorer import Reads, Scorer
from claw.sources.chat.store import Store

AT_ONCE = 16
POLL_S = 0.1


class JudgeWorker:
    def __init__(self, store: Store, scorer: Scorer, on_failure: Callable[[Exception], None]) -> None:
        self._store, self._scorer, self._on_failure = store, scorer, on_failure
        self._closed, self._report = threading.Event(), FailureWarnings()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """A judge that hangs is not waited for. Its turns are judged after the next start."""
        self._closed.set()
        self._thread.join(timeout=10)

    def _work(self) -> None:
        try:
            while not self._closed.wait(POLL_S):
                if groups := self._store.unjudged(AT_ONCE):
                    self._judge(groups)
        except Exception as error:
            self._on_failure(error)

    def _judge(self, groups: list[Group]) -> None:
        episodes = self._scored(groups)
        if self._closed.is_set():  # the scorer may have been closed under it
            return
        self._report(episodes)
        with self._store.transaction():
            for episode in episodes:
                (turn,) = episode.turns
                if turn.reward and Reads.siblings not in self._scorer.reads:  # there is nothing to compare it with
                    total = turn.reward + (turn.weighted_verdict or turn.verdict or 0)
                    turn.verdict = (total > 0) - (total < 0)
                self._store.judge(episode.task, turn, episode.measures)

    def _scored(self, unjudged: list[Group]) -> list[Episode]:
        """If the scorer raises, retries each turn alone, so that one bad turn cannot stop the chat at every start."""
        groups = deepcopy(unjudged)
        try:
            self._scorer.score(groups)
        except ClawError:
            raise
        except Exception as error:
            if len(unjudged) > 1:
                return [episode for group in unjudged for episode in self._scored([group])]
            groups[0].episodes[0].fail(Failure("judge_failed", f"{type(error).__name__}: {first_line(error)}"))
        return list(episodes_of(groups))

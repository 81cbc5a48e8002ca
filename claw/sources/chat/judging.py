"""Judges turns in the background, as soon as they have a next state. The database is its queue."""

import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from claw.errors import ClawError, first_line
from claw.records import Ending, Episode, Failure, Group, Turn, episodes_of
from claw.results.health import FailureWarnings
from claw.rewards.scorer import Reads, Scorer
from claw.sources.chat.store import Store

AT_ONCE = 16
POLL_S = 0.1


def groups_of(turns: dict[int, Turn]) -> list[Group]:
    """A turn that stands alone has its verdict as all of its advantage."""
    groups = defaultdict(list)
    for id_, turn in turns.items():
        outcome = turn.reward if turn.info["contest"] else turn.verdict or 0
        episode = Episode(id_, [turn], Ending.DONE, turn.verdict == 1, outcome, measures=turn.info["measures"])
        groups[turn.info["contest"] or id_].append(episode)
    for episodes in groups.values():
        worst = min(episode.outcome or 0.0 for episode in episodes)
        for episode in (one for one in episodes if one.turns[0].verdict == -1):  # the user outranks the scorer
            episode.outcome = worst
    return list(map(Group, groups.values()))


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
                if turns := self._store.unjudged(AT_ONCE):
                    self._judge(turns)
        except Exception as error:
            self._on_failure(error)

    def _judge(self, turns: dict[int, Turn]) -> None:
        episodes = self._scored(turns)
        if self._closed.is_set():  # the scorer may have been closed under it
            return
        self._report(episodes)
        with self._store.transaction():
            for episode in episodes:
                (turn,) = episode.turns
                if turn.reward and Reads.siblings not in self._scorer.reads:  # there is nothing to compare it with
                    lean = turn.reward + turn.info.get("weighted_verdict", turn.verdict or 0)
                    turn.verdict = (lean > 0) - (lean < 0)
                self._store.judge(episode.task, turn, episode.measures)

    def _scored(self, turns: dict[int, Turn]) -> list[Episode]:
        """A turn that trips the scorer up costs only itself, or it would stop the chat at every start."""
        groups = groups_of({id_: replace(turn) for id_, turn in turns.items()})
        try:
            self._scorer.score(groups)
        except ClawError:
            raise
        except Exception as error:
            if len(turns) > 1:
                return [episode for id_, turn in turns.items() for episode in self._scored({id_: turn})]
            groups[0].episodes[0].fail(Failure("judge_failed", f"{type(error).__name__}: {first_line(error)}"))
        return list(episodes_of(groups))

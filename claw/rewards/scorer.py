"""A scorer annotates finished episodes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from enum import Flag, auto
from typing import Protocol

from claw.config.schema import Config
from claw.model.network import Network
from claw.policy.policy import Policy
from claw.records import Episode, Group, episodes_of
from claw.services.placement import Placement

UNSCORED = "unscored"  # the cause where a reward has nothing to say, and nothing went wrong


class Reads(Flag):
    """What a scorer goes by. A chat has a reply's next state or its siblings, and never both."""

    reply = auto()
    next_state = auto()
    siblings = auto()


class ScoringInterrupted(KeyboardInterrupt):
    """A stop was asked for, and the scores are too long in coming."""


class Resources(Protocol):
    """What a run lends its scorer. Each part is made when it is first asked for."""

    config: Config
    stop_requested: Callable[[], bool]

    @property
    def policy(self) -> Policy: ...

    @property
    def network(self) -> Network: ...

    @property
    def placement(self) -> Placement: ...


class Scorer(ABC):
    reads = Reads.reply
    has_outcome = True  # of its own. One without passes on the environment's

    def open(self, resources: Resources) -> None:  # noqa: B027 (optional)
        """Loads or connects to whatever scoring needs."""

    @abstractmethod
    def score(self, groups: Sequence[Group]) -> None:
        """Sets each episode's outcome, and its turns' verdicts and hints. What cannot be scored is failed.

        Several threads may call it at once.
        """

    def close(self) -> None:  # noqa: B027 (optional)
        pass


def scorable(groups: Iterable[Group]) -> list[Episode]:
    """Those that there is something to score in."""
    return [episode for episode in episodes_of(groups) if episode.failure is None and episode.turns]

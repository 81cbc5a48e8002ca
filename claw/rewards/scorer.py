"""A scorer annotates finished episodes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from claw.config.schema import Config
from claw.policy.policy import Policy
from claw.records import Group


class Scorer(ABC):
    def open(self, config: Config, policy: Policy) -> None:  # noqa: B027 (optional)
        """Loads or connects to whatever scoring needs."""

    @abstractmethod
    def score(self, groups: Sequence[Group]) -> None:
        """Sets each episode's outcome, and its turns' verdicts and hints. What cannot be scored is failed."""

    def close(self) -> None:  # noqa: B027 (optional)
        pass

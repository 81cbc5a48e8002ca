"""An environment is two methods."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from claw.records import Message, Tool


@dataclass(frozen=True)
class Observation:
    text: str
    choices: tuple[str, ...] = ()  # if any, the reply is the prefill and one of these
    prefill: str = ""  # how the reply begins
    key: str | None = None  # names the task that this state is, so that it is held out in mid-episode too
    board: str = ""  # a picture in text, for people
    role: str = "user"  # or tool
    tools: Sequence[Tool] = ()  # that the reply may call
    data: Any = None  # any JSON, for an agent that reads more than the text
    images: dict[str, list[bytes]] = field(default_factory=dict)  # PNG files, by their placeholder in the text
    history: Sequence[Message] = ()  # messages that stand before the text, at an episode's start
    row: dict[str, Any] | None = None  # the task as its file has it, for a reward. The policy never sees this

    @property
    def content(self) -> str:
        return self.text if self.key is None else self.key


@dataclass(frozen=True)
class Transition:
    observation: Observation
    reward: float
    done: bool
    success: bool = False
    info: dict[str, Any] = field(default_factory=dict)  # reward=env reads `verdict` and `hint` here


class Environment(ABC):
    """The same seed and the same replies must give the same episode."""

    system_prompt: str = ""
    local_options: ClassVar[tuple[str, ...]] = ()  # these name files or code, so no request to a server may set them

    @abstractmethod
    def reset(self, seed: int) -> Observation: ...

    @abstractmethod
    def step(self, reply: str) -> Transition: ...

    def start(self, task: dict[str, Any]) -> Observation:
        """In place of `reset`, for a task that the caller brings."""
        raise TypeError(f"{type(self).__name__} takes seeds for tasks. Give it a start(task) method, or give integers.")

    def test_seeds(self) -> Sequence[int]:
        """The seeds of a test set of its own. With none, a share of all its tasks is held out."""
        return ()

    def why_no_rewards(self) -> str | None:
        """The cause and its remedy, if these tasks leave all scoring to another reward."""
        return None

    def final_reward(self) -> float:
        """A bonus on top of the steps' rewards, asked for when the episode is over."""
        return 0.0

    def close(self) -> None:  # noqa: B027 (optional)
        """Releases whatever the environment holds."""

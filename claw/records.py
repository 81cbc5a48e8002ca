"""The vocabulary. Everything claw learns from is a model call, and what happened next."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

Ids = tuple[int, ...]
Message = dict[str, Any]  # a role and a content, and perhaps tool calls
Tool = dict[str, Any]  # in OpenAI's shape
Metrics = dict[str, float]


@dataclass(frozen=True)
class Completion:
    """What the sampler drew, and the distribution that it drew from."""

    ids: Ids
    logprobs: tuple[float, ...]
    temperature: float  # 0 is greedy; its log-probs are those at temperature 1
    version: int
    stop_reason: Literal["stop", "stop_sequence", "length"]  # an end token, a client's own text, or the limit
    allowed: tuple[Ids, ...] | None = None  # the tokens offered at each position; None is the whole vocabulary

    def __post_init__(self) -> None:
        if len(self.logprobs) != len(self.ids) or (self.allowed is not None and len(self.allowed) != len(self.ids)):
            raise ValueError(f"A completion of {len(self.ids)} ids needs a log-prob and an allowed set for each.")


@dataclass
class Turn:
    messages: list[Message]
    prompt_ids: Ids
    completion: Completion
    reply: str  # starts with the prefill
    prefill: str = ""
    tools: Sequence[Tool] = ()
    board: str = ""  # the state as a person would draw it; the policy never sees this

    next_state: str | None = None
    next_role: str = "environment"  # or user, or tool
    next_board: str = ""
    info: dict[str, Any] = field(default_factory=dict)
    reward: float | None = None
    verdict: int | None = None  # -1, 0 or +1
    votes: list[int | None] = field(default_factory=list)  # a judge's; None is one that could not be read
    hint: str | None = None

    advantage: float | None = None
    pull: list[float] | None = None  # the teacher's log-prob less the student's, for each id
    skipped: str | None = None  # why this turn is not trained on

    @property
    def request(self) -> str:
        """What the reply answers."""
        return self.info.get("request") or self.messages[-1]["content"]


class Ending(StrEnum):
    DONE = "done"
    OUT_OF_TURNS = "out_of_turns"
    OUT_OF_TOKENS = "out_of_tokens"
    TIMED_OUT = "timed_out"
    FAILED = "failed"


ENDINGS = {"timeout": Ending.TIMED_OUT, "context_overflow": Ending.OUT_OF_TOKENS}  # by a failure's cause


@dataclass(frozen=True)
class Failure:
    cause: str  # a short name to count by
    detail: str


@dataclass
class Episode:
    task: int
    turns: list[Turn] = field(default_factory=list)
    ending: Ending | None = None
    success: bool = False
    outcome: float | None = None  # None until scored, and for good after a failure
    failure: Failure | None = None
    measures: Metrics = field(default_factory=dict)  # logged by name, and not trained on
    row: dict[str, Any] | None = None  # the task as its file has it

    def fail(self, failure: Failure) -> None:
        """A failure is not a reward: the episode leaves the baseline and the loss."""
        self.failure, self.ending, self.outcome, self.success = (
            failure,
            ENDINGS.get(failure.cause, Ending.FAILED),
            None,
            False,
        )
        for turn in self.turns:
            turn.skipped = failure.cause

    def pay(self, reward: float) -> None:
        """One reward for all of it, which the last turn gets."""
        self.outcome = reward
        for turn in self.turns:
            turn.reward = reward if turn is self.turns[-1] else 0.0

    def conversation(self) -> list[Message]:
        return conversation([vars(turn) for turn in self.turns])


@dataclass
class Group:
    """The episodes that are compared with each other, perhaps only one."""

    episodes: list[Episode]

    @property
    def scored(self) -> list[Episode]:
        return [episode for episode in self.episodes if episode.outcome is not None]

    @property
    def flat(self) -> bool:
        return len({episode.outcome for episode in self.scored}) < 2


def episodes_of(groups: Iterable[Group]) -> Iterator[Episode]:
    return (episode for group in groups for episode in group.episodes)


def turns_of(groups: Iterable[Group]) -> Iterator[Turn]:
    return (turn for episode in episodes_of(groups) for turn in episode.turns)


def conversation(turns: Sequence[Mapping[str, Any]]) -> list[Message]:
    """All of an episode, live or recorded, however little of it each prompt showed."""
    said = [(message["role"], as_read(message)) for message in turns[0]["messages"]]
    for turn, later in zip(turns, [*turns[1:], None], strict=True):
        said.append(("assistant", turn["reply"]))
        if turn["next_state"]:
            said.append(("tool" if turn.get("next_role") == "tool" else "user", turn["next_state"]))
        elif later and (last := later["messages"][-1])["content"]:
            said.append(("tool" if last["role"] == "tool" else "user", last["content"]))
    return [{"role": role, "content": content} for role, content in said]


def as_read(message: Message) -> str:
    """A message as a person or a judge reads it: the content and the calls, without the reasoning."""

    def spelt(call: Mapping[str, Any]) -> str:
        given = call["arguments"]
        return f"{call['name']}({given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)})"

    calls = [spelt(call["function"]) for call in message.get("tool_calls") or ()]
    return "\n".join(filter(None, [message["content"], *calls]))

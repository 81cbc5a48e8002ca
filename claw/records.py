"""The vocabulary. Everything claw learns from is a model call, and what happened next."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal

from claw.messages import Message, parse_reply

Ids = tuple[int, ...]
Tool = dict[str, Any]  # in OpenAI's shape
Metrics = dict[str, float]


@dataclass(frozen=True)
class Prompt:
    """Everything that the model reads before its reply."""

    ids: Ids
    opening: str = ""  # the start of the reply that the ids already hold: opened reasoning, and the prefill

    def extended(self, ids: Ids) -> "Prompt":
        return replace(self, ids=self.ids + ids)


@dataclass(frozen=True)
class Completion:
    """The sampled tokens, and the distribution that they were sampled from."""

    ids: Ids
    logprobs: tuple[float, ...]
    temperature: float  # 0 is greedy; its log-probs are those at temperature 1
    version: int
    stop_reason: Literal["stop", "stop_sequence", "length"]  # an end token, a client's own text, or the limit
    allowed: tuple[Ids, ...] | None = None  # the tokens offered at each position; None is the whole vocabulary
    masks: Sequence[str] = ()  # what a grammar left of the vocabulary at each position, if there was one

    def __post_init__(self) -> None:
        if len(self.logprobs) != len(self.ids) or (self.allowed is not None and len(self.allowed) != len(self.ids)):
            raise ValueError(f"A completion of {len(self.ids)} ids needs a log-prob and an allowed set for each.")

    def cut(self, tokens: int) -> "Completion":
        if len(self.ids) <= tokens:
            return self
        return replace(
            self,
            ids=self.ids[:tokens],
            logprobs=self.logprobs[:tokens],
            stop_reason="length",
            allowed=self.allowed and self.allowed[:tokens],
            masks=self.masks[:tokens],
        )


@dataclass
class Feedback:
    """What an environment or an agent program said about a turn. A scorer decides whether to use it."""

    verdict: int | None = None
    hint: str | None = None
    reward_parts: Metrics = field(default_factory=dict)
    checked: bool = True  # False where the task has no reference to check the reply against
    info: Mapping[str, object] = field(default_factory=dict)  # all that was said, for users' own code
    screenshot: Any = None  # a picture of what the reply acted on, for the report
    click: Sequence[float] | None = None  # where on it, as shares of its width and height


@dataclass(frozen=True)
class ClientCall:
    """What is known only of a turn that a client asked for at the endpoint."""

    template_args: Mapping[str, Any] = field(default_factory=dict)  # the request's own
    received: Message | None = None  # the message that the client got. `Turn.reply` is its readable text
    user_text: str = ""  # in a chat, the user's last words without the client's additions
    served_step: int | None = None  # in a chat, the step at which it was sampled. After a rollback, not its version


@dataclass
class CriticEstimate:
    """With a critic, one number for each sampled id. `Turn.advantage` is then the mean of `advantages`."""

    values: Sequence[float] = ()
    advantages: Sequence[float] = ()
    targets: Sequence[float | None] = ()  # what the critic is trained towards. None where it is not trained


@dataclass
class Turn:
    """One model call, and what happened next. Each part of the loop fills in its own fields."""

    # The call.
    messages: list[Message]
    prompt: Prompt
    completion: Completion
    reply: str  # starts with the prefill
    prefill: str = ""
    tools: Sequence[Tool] = ()
    _: KW_ONLY
    choices: Sequence[str] = ()  # the only endings that the reply could have
    client: ClientCall = field(default_factory=ClientCall)
    demonstrated: bool = False  # the reply was given, and not sampled from the policy
    teacher_messages: list[Message] | None = None  # what the teacher reads, if not `messages`. They are never recorded

    # The source's fields.
    board: str = ""  # the state as a person would draw it; the policy never sees this
    shows: Sequence[str] = ()  # the identities of the tasks in its prompt
    action: str = ""  # the reply as the environment got it
    next_state: str | None = None
    next_role: str = "environment"  # or user, or tool
    next_board: str = ""
    next_pictures: Sequence[Any] = ()  # the pictures whose marks are in `next_state`
    feedback: Feedback = field(default_factory=Feedback)
    reward: float | None = None

    # The scorer's fields.
    verdict: int | None = None  # -1, 0 or +1
    weighted_verdict: float | None = None  # in a mix, the weighted sum of the parts' verdicts. `verdict` is its sign
    votes: list[int | None] = field(default_factory=list)  # a judge's; None is one that could not be read
    hint: str | None = None
    hints: Sequence[str] = ()  # if `hint` is among them, the learner may choose another

    # The learner's fields.
    advantage: float | None = None
    critic: CriticEstimate = field(default_factory=CriticEstimate)
    pull: list[float] | None = None  # the teacher's log-prob less the student's, for each id
    skipped: str | None = None  # why this turn is not trained on. Any part may set it

    @property
    def message(self) -> Message:
        """The reply, with its reasoning and its tool calls apart."""
        return self.client.received or parse_reply(self.reply, bool(self.tools))

    @property
    def request(self) -> str:
        """The text that the reply answers."""
        return self.client.user_text or self.messages[-1]["content"]

    @property
    def rehearsed(self) -> bool:
        """Whether the policy wrote the reply to `teacher_messages`, and is to learn it without them."""
        return self.demonstrated and self.teacher_messages is not None

    def lag(self, step: int) -> int:
        """The number of updates between sampling this turn and training on it in `step`."""
        sampled_at = self.completion.version if self.client.served_step is None else self.client.served_step
        return step - 1 - sampled_at


class Ending(StrEnum):
    DONE = "done"
    OUT_OF_TURNS = "out_of_turns"
    OUT_OF_TOKENS = "out_of_tokens"
    TIMED_OUT = "timed_out"
    FAILED = "failed"


ENDINGS = {"timeout": Ending.TIMED_OUT, "context_overflow": Ending.OUT_OF_TOKENS}  # by a failure's cause


@dataclass(frozen=True)
class Failure:
    """Why an episode could not be played or scored."""

    cause: str  # a short name to count by
    detail: str


@dataclass
class Episode:
    """One attempt at a task."""

    task: int
    turns: list[Turn] = field(default_factory=list)
    ending: Ending | None = None
    success: bool = False  # whether the task was solved, even if the episode could not be scored
    outcome: float | None = None  # the return. None until it is scored, and after a failure
    failure: Failure | None = None
    measures: Metrics = field(default_factory=dict)  # logged by name, and not trained on
    row: dict[str, Any] | None = None  # the task as its file has it
    held_out: bool = False  # whether it reached a held-out task, even after its last turn
    env: str = ""  # in a mix, the name of its part
    paused: bool = False  # a search has stopped it before its end, to score it
    explores: bool = False  # it was played with examples or a faded adapter, so not by the policy as it is trained
    reference: str | None = None  # a right reply, for the report
    label: str | None = None  # the task's class, where the tasks have classes

    @property
    def predicted(self) -> Any:
        """The class that the last reply names, or None."""
        return self.turns[-1].feedback.info.get("predicted") if self.turns else None

    def fail(self, failure: Failure) -> None:
        """A failure is not a reward: the episode leaves the baseline and the loss."""
        self.failure = failure
        self.ending = ENDINGS.get(failure.cause, Ending.FAILED)
        self.outcome = None
        for turn in self.turns:
            turn.skipped = failure.cause

    def set_reward(self, reward: float) -> None:
        """Sets one reward for the whole episode. Its last turn gets it."""
        self.outcome = reward
        for turn in self.turns:
            turn.reward = reward if turn is self.turns[-1] else 0.0

    def rewards(self) -> list[float]:
        """Each turn's reward. Where a scorer has set only the outcome, the last turn makes up the difference."""
        rewards = [turn.reward or 0.0 for turn in self.turns]
        if rewards and self.outcome is not None and not math.isclose(self.outcome, sum(rewards), abs_tol=1e-9):
            rewards[-1] += self.outcome - sum(rewards)
        return rewards

    def conversation(self) -> list[Message]:
        return conversation([vars(turn) for turn in self.turns])

    def state(self) -> list[Message]:
        """What a reward model reads."""
        return self.conversation() if self.paused else state_of(self.conversation(), len(self.turns))


@dataclass
class Group:
    """The episodes that are compared with each other, perhaps only one."""

    episodes: list[Episode]

    @property
    def scored(self) -> list[Episode]:
        return [episode for episode in self.episodes if episode.outcome is not None]

    @property
    def flat(self) -> bool:
        """Whether all its outcomes are equal."""
        return len({episode.outcome for episode in self.scored}) < 2


def episodes_of(groups: Iterable[Group]) -> Iterator[Episode]:
    return (episode for group in groups for episode in group.episodes)


def turns_of(groups: Iterable[Group]) -> Iterator[Turn]:
    return (turn for episode in episodes_of(groups) for turn in episode.turns)


def conversation(turns: Sequence[Mapping[str, Any]]) -> list[Message]:
    """All of an episode, live or recorded, however little of it each prompt showed."""
    said = [(message["role"], readable_text(message)) for message in turns[0]["messages"]]
    for turn, later in zip(turns, [*turns[1:], None], strict=True):
        said.append(("assistant", turn["reply"]))
        role = turn.get("next_role")
        content = turn["next_state"]
        if later and not content:
            role = later["messages"][-1]["role"]
            content = later["messages"][-1]["content"]
        if content:
            said.append(("tool" if role == "tool" else "user", content))
    return [{"role": role, "content": content} for role, content in said]


def state_of(conversation: list[Message], turns: int) -> list[Message]:
    """What a reward model reads. After a lone reply comes its grade, such as "Right.", which would give it away."""
    return conversation[:-1] if turns == 1 and conversation[-1]["role"] != "assistant" else conversation


def user_message(text: str) -> Message:
    return {"role": "user", "content": text}


def readable_text(message: Message) -> str:
    """A message as a person or a judge reads it: the content and the calls, without the reasoning."""

    def formatted(call: Mapping[str, Any]) -> str:
        given = call["arguments"]
        return f"{call['name']}({given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)})"

    calls = [formatted(call["function"]) for call in message.get("tool_calls") or ()]
    return "\n".join(filter(None, [message["content"], *calls]))

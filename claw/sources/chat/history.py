"""Reads a request's message history, to find which reply it continues and what was said after that reply."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from claw.config.sources import RulesConfig
from claw.endpoint.request import plain_call
from claw.errors import ClawError
from claw.markup import parse
from claw.records import Message


@dataclass(frozen=True)
class History:
    """What a request's messages say about its conversation. The keys are hashes that identify messages."""

    side: str | None  # the rule that marks this request as housekeeping, if any
    request: str  # the latest user message
    key: str  # hash of the whole conversation, without the system prompt
    system_key: str
    next_state: str  # all that was said after the last reply
    next_role: str
    own_words: str  # the part of that which is the user's, unless the reply called a tool
    earlier_keys: Sequence[str] = ()  # hashes of the conversation before each of its replies
    reply_key: str | None = None  # hash of the last reply
    reply_length: int = 0
    request_before: str = ""  # the user message that the reply answered
    reply_is_side: bool = False  # according to the rules; the client may have said otherwise

    @property
    def key_before(self) -> str:
        return self.earlier_keys[-1] if self.earlier_keys else ""


class Rules:
    """The patterns of `env.rules`, which strip client-generated text and recognise housekeeping requests."""

    def __init__(self, config: RulesConfig) -> None:
        self._unseen, self.answers = config.unseen, config.answers
        try:
            self._machine_text = [re.compile(pattern) for pattern in config.machine_text]
            self._side_turns, self._side_systems = _compiled(config.side_turns), _compiled(config.side_systems)
        except re.error as error:
            raise ClawError(f"env.rules holds a bad regular expression, {error.pattern!r}: {error.msg}.") from error

    def read(self, messages: Sequence[Message]) -> History:
        system = "\n".join(message["content"] for message in messages if message["role"] == "system")
        visible, side = self._visible(messages)
        replies = [index for index, message in enumerate(visible) if message["role"] == "assistant"]
        last, keys = max(replies, default=-1), _prefix_keys(visible)
        after, reply = visible[last + 1 :], visible[last] if replies else {}
        said = [message["content"] for message in after if message["role"] == "user"]
        return History(
            side=_match(self._side_systems, system) or side,
            request=_request(visible),
            key=keys[-1],
            system_key=digest(system),
            next_state="\n\n".join(message["content"] or "(no output)" for message in after),
            next_role="user" if said else "tool",
            own_words="" if reply.get("tool_calls") else "\n\n".join(said),  # some clients send results as the user
            earlier_keys=[keys[index] for index in replies],
            reply_key=message_hash(reply) if reply else None,
            reply_length=len(_canonical(reply)) if reply else 0,
            request_before=_request(visible[: max(last, 0)]),
            reply_is_side=bool(reply.get("side")),
        )

    def _visible(self, messages: Sequence[Message]) -> tuple[list[Message], str | None]:
        """The conversation as the user sees it, and the rule that its last user message matches."""
        visible, side = [], None
        for message in (self._cleaned(message) for message in messages if message["role"] != "system"):
            if message["role"] == "user" and not message["content"]:
                continue
            if message["role"] == "user":  # housekeeping continues through its tool calls, until the next user message
                side = _match(self._side_turns, message["content"])
            if side not in self._unseen:
                visible.append(message | {"side": side})
        return visible, side

    def _cleaned(self, message: Message) -> Message:
        text = message["content"]
        for pattern in self._machine_text if message["role"] != "assistant" else ():
            text = pattern.sub("", text)
        return message | {"content": text.strip()}


def _compiled(patterns: dict[str, str]) -> dict[str, re.Pattern[str]]:
    return {name: re.compile(pattern) for name, pattern in patterns.items() if pattern}


def _match(patterns: dict[str, re.Pattern[str]], text: str) -> str | None:
    return next((name for name, pattern in patterns.items() if pattern.search(text)), None)


def message_hash(message: Message) -> str:
    return digest(_canonical(message))


def digest(*texts: str | None) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:32]


def _prefix_keys(messages: Sequence[Message]) -> list[str]:
    """The `digest` of the first 0, 1, 2... messages, in one pass."""
    running, keys = hashlib.sha256(b"["), [digest()]
    for index, message in enumerate(messages):
        running.update((", " * bool(index) + json.dumps(_canonical(message))).encode())
        closed = running.copy()
        closed.update(b"]")
        keys.append(closed.hexdigest()[:32])
    return keys


def _canonical(message: Message) -> str:
    """Keeps only what clients echo unchanged: not the reasoning, spacing, argument order or call ids."""
    words = parse(message["content"] or "", tools=False, final=True).content.split()
    calls = [json.dumps(plain_call(**call["function"]), sort_keys=True) for call in message.get("tool_calls", ())]
    return " ".join(words + calls)


def _request(visible: Sequence[Message]) -> str:
    return next((message["content"] for message in reversed(visible) if message["role"] == "user"), "")

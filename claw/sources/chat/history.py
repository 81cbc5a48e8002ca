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
    key: str  # hash of the whole conversation
    reply_key: str | None = None  # hash of the last reply in it
    reply_length: int = 0
    key_before: str = ""  # hash of the conversation before that reply
    request_before: str = ""  # the user message that the reply answered
    next_state: str = ""  # all that was said after that reply
    next_role: str = "user"
    reply_is_side: bool = False  # according to the rules; the client may have said otherwise


class Rules:
    """The patterns of `env.rules`, which strip client-generated text and recognise housekeeping requests."""

    def __init__(self, config: RulesConfig) -> None:
        self._unseen = config.unseen
        try:
            self._machine_text = [re.compile(pattern) for pattern in config.machine_text]
            self._side_turns, self._side_systems = _compiled(config.side_turns), _compiled(config.side_systems)
        except re.error as error:
            raise ClawError(f"env.rules holds a bad regular expression, {error.pattern!r}: {error.msg}.") from error

    def read(self, messages: Sequence[Message]) -> History:
        visible: list[Message] = []
        side = None
        system = _match(self._side_systems, "\n".join(m["content"] for m in messages if m["role"] == "system"))
        for message in (self._cleaned(message) for message in messages if message["role"] != "system"):
            if message["role"] == "user" and not message["content"]:
                continue
            if message["role"] == "user":  # housekeeping continues through its tool calls, until the next user message
                side = _match(self._side_turns, message["content"])
            if side not in self._unseen:
                visible.append(message | {"side": side})
        now = system or side, _request(visible), _key(visible)
        last = max((index for index, message in enumerate(visible) if message["role"] == "assistant"), default=-1)
        before, after = visible[: max(last, 0)], visible[last + 1 :]
        role = "user" if any(message["role"] == "user" for message in after) else "tool"
        following = "\n\n".join(message["content"] or "(no output)" for message in after)
        if last < 0:
            return History(*now, next_state=following, next_role=role)
        reply, earlier = visible[last], (_key(before), _request(before))
        reply_key, length = message_hash(reply), len(_canonical(reply))
        return History(*now, reply_key, length, *earlier, following, role, bool(reply["side"]))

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
    return _key([message])


def _key(messages: Sequence[Message]) -> str:
    return hashlib.sha256(json.dumps(list(map(_canonical, messages))).encode()).hexdigest()[:32]


def _canonical(message: Message) -> str:
    """Keeps only what clients echo unchanged: not the reasoning, spacing, argument order or call ids."""
    words = parse(message["content"] or "", tools=False, final=True).content.split()
    calls = [json.dumps(plain_call(**call["function"]), sort_keys=True) for call in message.get("tool_calls", ())]
    return " ".join(words + calls)


def _request(visible: Sequence[Message]) -> str:
    return next((message["content"] for message in reversed(visible) if message["role"] == "user"), "")

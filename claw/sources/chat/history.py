"""Reads a request's history: which reply it continues, and what was said after that reply."""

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
    side: str | None  # the rule by which this request is housekeeping
    request: str  # what is being asked now
    key: str  # of the whole conversation
    reply_key: str | None = None  # of the last reply in it
    reply_length: int = 0
    key_before: str = ""  # of the conversation before that reply
    request_before: str = ""  # what that reply answered
    next_state: str = ""  # all that was said after that reply
    next_role: str = "user"
    reply_is_side: bool = False  # by the rules. Its client may have said otherwise


class Rules:
    def __init__(self, config: RulesConfig) -> None:
        self._unseen = config.unseen
        try:
            self._machine_text = [re.compile(pattern) for pattern in config.machine_text]
            self._side_turns, self._side_systems = _compiled(config.side_turns), _compiled(config.side_systems)
        except re.error as error:
            raise ClawError(f"env.rules holds a bad regular expression, {error.pattern!r}: {error.msg}.") from error

    def read(self, messages: Sequence[Message]) -> History:
        said: list[Message] = []
        side = None
        system = _match(self._side_systems, "\n".join(m["content"] for m in messages if m["role"] == "system"))
        for message in (self._cleaned(message) for message in messages if message["role"] != "system"):
            if message["role"] == "user" and not message["content"]:
                continue
            if message["role"] == "user":  # housekeeping lasts, through its tool calls, until the user speaks
                side = _match(self._side_turns, message["content"])
            if side not in self._unseen:
                said.append(message | {"side": side})
        now = system or side, _request(said), _key(said)
        last = max((index for index, message in enumerate(said) if message["role"] == "assistant"), default=-1)
        before, after = said[: max(last, 0)], said[last + 1 :]
        role = "user" if any(message["role"] == "user" for message in after) else "tool"
        following = "\n\n".join(message["content"] or "(no output)" for message in after)
        if last < 0:
            return History(*now, next_state=following, next_role=role)
        reply = said[last]
        return History(
            *now,
            key_of(reply),
            len(_canonical(reply)),
            _key(before),
            _request(before),
            following,
            role,
            bool(reply["side"]),
        )

    def _cleaned(self, message: Message) -> Message:
        text = message["content"]
        for pattern in self._machine_text if message["role"] != "assistant" else ():
            text = pattern.sub("", text)
        return message | {"content": text.strip()}


def _compiled(patterns: dict[str, str]) -> dict[str, re.Pattern[str]]:
    return {name: re.compile(pattern) for name, pattern in patterns.items() if pattern}


def _match(patterns: dict[str, re.Pattern[str]], text: str) -> str | None:
    return next((name for name, pattern in patterns.items() if pattern.search(text)), None)


def key_of(message: Message) -> str:
    return _key([message])


def _key(messages: Sequence[Message]) -> str:
    return hashlib.sha256(json.dumps(list(map(_canonical, messages))).encode()).hexdigest()[:32]


def _canonical(message: Message) -> str:
    """What survives a client: not the reasoning, the spacing, the order of arguments or the ids of calls."""
    words = parse(message["content"] or "", tools=False, final=True).content.split()
    calls = [json.dumps(plain_call(**call["function"]), sort_keys=True) for call in message.get("tool_calls", ())]
    return " ".join(words + calls)


def _request(said: Sequence[Message]) -> str:
    return next((message["content"] for message in reversed(said) if message["role"] == "user"), "")

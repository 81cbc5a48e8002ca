"""One reply as it is written: tokens in, OpenAI's deltas out. Streamed or not, it is read in the same way."""

import uuid
from collections.abc import Sequence
from typing import Any

from claw.markup import Parsed, held_back
from claw.model.template import Template
from claw.policy.engine import Token
from claw.records import Message, Tool


class Choice:
    """One of a request's replies."""

    def __init__(
        self, index: int, template: Template, opening: str, stops: Sequence[str], tools: Sequence[Tool]
    ) -> None:
        """`opening` is markup that the prompt has begun already."""
        self.index, self._template, self._opening, self._stops, self._tools = index, template, opening, stops, tools
        self.tokens: list[Token] = []  # without the one that ends the turn
        self.text = ""
        self.stopped = False
        self._ids: list[int] = []
        self._context = self._read = 0  # ids up to `_read` are in the text; those from `_context` on shape the next
        self._sent, self._tokens_sent = Parsed(), 0
        self._call_ids: list[str] = []

    def add_token(self, token: Token) -> bool:
        """Whether the reply has ended."""
        if token.id in self._template.stop_ids:
            self.stopped = True
            return True
        self.tokens.append(token)
        if self._template.shows(token.id):
            self._ids.append(token.id)
            self._decode(final=False)
        return self.stopped

    def delta(self, final: bool) -> dict[str, Any]:
        """What has become certain since the last one."""
        now, before = self._parse(final), self._sent
        self._sent = now
        delta = {
            "reasoning_content": now.reasoning[len(before.reasoning) :],
            "content": now.content[len(before.content) :],
            "tool_calls": [{"index": i} | call for i, call in enumerate(self._calls(now))][len(before.calls) :],
        }
        return {name: value for name, value in delta.items() if value}

    def new_logprobs(self) -> dict[str, Any]:
        new, self._tokens_sent = self.tokens[self._tokens_sent :], len(self.tokens)
        entries = [
            self._entry(token.id, token.logprob) | {"top_logprobs": [self._entry(*one) for one in token.alternatives]}
            for token in new
        ]
        return {"content": entries, "refusal": None}

    def message(self) -> Message:
        parsed = self._parse(final=True)
        message = {"role": "assistant", "content": parsed.content or (None if parsed.calls else ""), "refusal": None}
        more = {"reasoning_content": parsed.reasoning, "tool_calls": self._calls(parsed)}
        return message | {name: value for name, value in more.items() if value}

    def finish_reason(self) -> str:
        return "length" if not self.stopped else "tool_calls" if self._parse(final=True).calls else "stop"

    def _decode(self, final: bool) -> None:
        known, text = (self._spell(self._ids[self._context : end]) for end in (self._read, None))
        if text.endswith("\ufffd") and not final:  # a character is still incomplete
            return
        self._context, self._read = self._read, len(self._ids)
        self.text += text[len(known) :]
        if found := [self.text.find(stop) for stop in self._stops if stop in self.text]:
            self.text, self.stopped = self.text[: min(found)], True

    def _parse(self, final: bool) -> Parsed:
        if final and self._read < len(self._ids):
            self._decode(final)
        text = self.text if final else held_back(self.text, self._stops)
        return self._template.markup.parse(self._opening + text, self._tools or None, final)

    def _calls(self, parsed: Parsed) -> list[dict[str, Any]]:
        self._call_ids += [f"call_{uuid.uuid4().hex[:24]}" for _ in parsed.calls[len(self._call_ids) :]]
        return [
            {"id": id_, "type": "function", "function": c} for id_, c in zip(self._call_ids, parsed.calls, strict=False)
        ]

    def _entry(self, id_: int, logprob: float) -> dict[str, Any]:
        text = self._spell([id_])
        spelt = None if "\ufffd" in text else list(text.encode())  # it is part of a character
        return {"token": text, "logprob": max(logprob, -9999.0), "bytes": spelt}

    def _spell(self, ids: Sequence[int]) -> str:
        return self._template.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

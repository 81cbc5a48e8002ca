"""Messages to ids, and ids back to text."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from claw.markup import MARKS
from claw.records import Ids, Message, Tool, Turn

PLAIN = "{{ bos_token or '' }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}assistant:"
HOW_TO_CALL = 'To use a tool, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call>. The tools are:'


class Template:
    def __init__(self, tokenizer: Any, stop_ids: Iterable[int], arguments: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        # The first is the one that ends a turn.
        self.stop_ids: Ids = tuple(sorted(stop_ids, key=lambda id_: (id_ != tokenizer.eos_token_id, id_)))
        self._arguments = dict(arguments) if tokenizer.chat_template else {"chat_template": PLAIN}
        self.source = str(tokenizer.chat_template or PLAIN)
        self.special_tokens = {
            id_: str(token) for id_, token in tokenizer.added_tokens_decoder.items() if token.special
        }

    def encode(self, text: str) -> Ids:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(filter(self.shows, ids)), clean_up_tokenization_spaces=False)

    def shows(self, id_: int) -> bool:
        """Special tokens are no text, but for those that mark reasoning and tool calls."""
        return id_ not in self.special_tokens or self.special_tokens[id_] in MARKS

    def prompt_ids(
        self, messages: list[Message], prefill: str = "", previous: Turn | None = None, tools: Sequence[Tool] = ()
    ) -> Ids:
        """Where the text continues the `previous` turn, so do the ids: its reply stays as it was sampled."""
        text = self.render(messages, tools) + prefill
        if previous is not None and previous.completion.allowed is None:
            seen = self.render(previous.messages, previous.tools) + previous.reply
            if text.startswith(seen):
                return previous.prompt_ids + written_ids(previous) + self.encode(text[len(seen) :])
        return self.encode(text)

    def render(self, messages: list[Message], tools: Sequence[Tool] = ()) -> str:
        if "tools" not in self.source:
            messages, tools = spelled_out(messages, tools), ()
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=list(tools) or None, tokenize=False, add_generation_prompt=True, **self._arguments
            )
        except TemplateError:
            if len(messages) < 2 or messages[0]["role"] != "system":
                raise
            system, first, *rest = messages  # some templates have no system role
            return self.render([first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest], tools)


def spelled_out(messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
    """For a template that knows no tools: the tools, their calls and their results as plain text, in Qwen's format."""
    plain = []
    for message in messages:
        calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
        role, content = message["role"], "\n".join(filter(None, [message["content"], *calls]))
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        plain.append({"role": role, "content": content})
    if tools:
        own = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        listed = "\n".join([HOW_TO_CALL, *(_json(tool["function"]) for tool in tools)])
        plain.insert(0, {"role": "system", "content": "\n\n".join([*own, listed])})
    return plain


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def written_ids(turn: Turn) -> Ids:
    """A free-form reply's ids, less the token that ended it."""
    ids = turn.completion.ids
    return ids[:-1] if turn.completion.stop_reason == "stop" else ids

"""Messages to ids, and ids back to text."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from claw.records import Ids, Message, Turn

PLAIN = "{{ bos_token or '' }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}assistant:"


class Template:
    def __init__(self, tokenizer: Any, stop_ids: Iterable[int], arguments: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        # The first is the one that ends a turn.
        self.stop_ids: Ids = tuple(sorted(stop_ids, key=lambda id_: (id_ != tokenizer.eos_token_id, id_)))
        self._arguments = dict(arguments) if tokenizer.chat_template else {"chat_template": PLAIN}

    def encode(self, text: str) -> Ids:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def prompt_ids(self, messages: list[Message], prefill: str = "", previous: Turn | None = None) -> Ids:
        """Where the text continues the `previous` turn, so do the ids: its reply stays as it was sampled."""
        text = self._render(messages) + prefill
        if previous is not None and previous.completion.allowed is None:
            seen = self._render(previous.messages) + previous.reply
            if text.startswith(seen):
                return previous.prompt_ids + written_ids(previous) + self.encode(text[len(seen) :])
        return self.encode(text)

    def _render(self, messages: list[Message]) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **self._arguments
            )
        except TemplateError:
            if len(messages) < 2 or messages[0]["role"] != "system":
                raise
            system, first, *rest = messages  # some templates have no system role
            return self._render([first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest])


def written_ids(turn: Turn) -> Ids:
    """A free-form reply's ids, less the token that ended it."""
    ids = turn.completion.ids
    return ids[:-1] if turn.completion.stop_reason == "stop" else ids

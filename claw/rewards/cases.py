"""What a judge is shown, and what it gives back."""

from typing import NamedTuple

from claw.errors import ClawError
from claw.records import Turn


class Case(NamedTuple):
    request: str
    reply: str
    role: str  # who spoke next: user, tool or environment
    next_state: str

    @classmethod
    def of(cls, turn: Turn, max_chars: int) -> "Case":
        texts = turn.request, turn.reply, turn.next_role, turn.next_state or ""
        return cls(*(shorten(text, max_chars) for text in texts))

    def fill(self, prompt: str) -> str:
        return fill(prompt, **self._asdict())


class Judgement(NamedTuple):
    verdict: int
    votes: list[int | None]
    hint: str | None


def fill(prompt: str, **texts: str) -> str:
    try:
        return prompt.format(**texts)
    except (KeyError, IndexError, ValueError, AttributeError) as error:
        names = ", ".join(f"{{{name}}}" for name in texts)
        raise ClawError(f"This judge's prompt may hold {names}. Double any other brace. ({error})") from error


def shorten(text: str, max_chars: int) -> str:
    """Keeps both ends."""
    half = max_chars // 2
    return text if len(text) <= max_chars else f"{text[:half]} … {text[len(text) - half :]}"

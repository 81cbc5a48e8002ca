"""Puts examples into the prompts of an episode while it is played, and takes them out before anything reads it."""

from collections.abc import Sequence
from itertools import takewhile

from claw.messages import Message
from claw.records import Episode
from claw.templates import Template


def with_examples(messages: list[Message], examples: Sequence[Message]) -> list[Message]:
    start = _after_system(messages)
    return [*messages[:start], *examples, *messages[start:]]


def hide_examples(episode: Episode, examples: Sequence[Message], template: Template) -> None:
    """Gives each turn the prompt that it would have had without them. Its log-probs stay as they were sampled."""
    if not examples:
        return
    previous = None
    for turn in episode.turns:
        start = _after_system(turn.messages)
        turn.messages = turn.messages[:start] + turn.messages[start + len(examples) :]
        turn.prompt = template.prompt(turn.messages, turn.prefill, previous, turn.tools, bool(turn.completion.allowed))
        previous = turn


def _after_system(messages: Sequence[Message]) -> int:
    return len(list(takewhile(lambda message: message["role"] == "system", messages)))

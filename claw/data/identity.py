"""A task's identity, and the other names by which it can be recognised.

The identity is a hash of the bare task, before any prompt is wrapped round it. It alone decides the task's side of the
split. The same task may come back in another form, such as a demonstration or an earlier turn of a longer conversation,
so each of its forms has a name too.
"""

import hashlib
import json
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from claw.data.taskfiles.columns import filled
from claw.data.taskfiles.values import normalize_text
from claw.messages import Message
from claw.records import Failure, readable_text
from claw.seeds import SEED_LIMIT

FEW = 10  # a column with fewer different values is taken to hold instructions, which many tasks share
GENERATED = "generated:"  # the prefix of a generated task's identity. Such tasks cannot be listed


class Task(NamedTuple):
    """A seed, and what is known of its task without playing it."""

    seed: int
    identity: str
    content: str  # its first observation's key or text. Tasks that differ in it are evaluated separately
    names: tuple[str, ...]  # the hashes by which it is recognised, including its identity
    env: str = ""  # in a mix, the name of its part
    left_out: str | None = None  # why it is neither trained on nor evaluated
    request: str = ""  # the name of its last message alone
    place: str = ""  # where its file has it. Only set if it is left out


class Listing(NamedTuple):
    """The tasks that are known without a reset."""

    tasks: Sequence[Task | Failure] = ()  # a seed chooses among them, modulo their number. Empty if they are generated
    test: Sequence[Task | Failure | int] = ()  # a test set of its own. A bare seed must be started to be known


def identity_of(text: str) -> str:
    return hashlib.blake2b(repr(("split", text)).encode(), digest_size=8).hexdigest()


def position_of(identity: str) -> int:
    """Its place among all possible tasks, from 0 up to SEED_LIMIT."""
    return int(identity.removeprefix(GENERATED), 16) % SEED_LIMIT


def name_of_text(text: str) -> str:
    """Letter case and spacing make no difference."""
    return identity_of(normalize_text(unicodedata.normalize("NFC", text)))


def name_of_row(values: Mapping[str, Any]) -> str:
    """A hash of the row's cells. It does not depend on the columns' names or order, or on which are shown."""
    cells = (cell if isinstance(cell, str) else json.dumps(cell, default=str) for cell in values.values() if cell)
    return name_of_text(" ".join(sorted(set(cells))))


def identity_of_conversation(messages: Iterable[Message], with_system: bool = False) -> str:
    names = [so_far for _, _, so_far in _walk(messages, with_system)]
    return names[-1] if names else name_of_text("")


def names_in(messages: Iterable[Message]) -> Iterator[str]:
    """The names of the tasks that these messages may show: each request alone, and the conversation up to it."""
    for role, alone, so_far in _walk(messages):
        if role == "user":
            yield alone
        if role != "assistant":
            yield so_far


def names_in_prompts(prompts: Sequence[Sequence[Message]]) -> Iterator[str]:
    """The names in an episode's prompts. A prompt that a later one continues has no others, so it is not read."""
    later: Sequence[Message] = []
    for messages in reversed(prompts):
        if not continues(later, messages):
            later = messages
            yield from names_in(messages)


def continues(messages: Sequence[Message], earlier: Sequence[Message]) -> bool:
    """Whether `messages` begins with all of `earlier`, and so shows every task that `earlier` shows."""
    return messages[: len(earlier)] == earlier


def _walk(messages: Iterable[Message], with_system: bool = False) -> Iterator[tuple[str, str, str]]:
    """Yields each message's role, its name, and the name of the conversation up to it."""
    so_far = ""
    for message in messages:
        if with_system or message["role"] != "system":
            alone = name_of_text(readable_text(message))
            so_far = identity_of(so_far + alone) if so_far else alone
            yield message["role"], alone, so_far


def with_split_key(task: Task, row: dict[str, Any]) -> Task:
    """Rows that share a `split_key` are all held out, or all trained on."""
    split_key = filled(row, "split_key")
    if split_key is None:
        return task
    identity = identity_of(str(split_key))
    return task._replace(identity=identity, names=(*task.names, identity))

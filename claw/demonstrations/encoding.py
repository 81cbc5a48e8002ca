"""Gives each reply of a conversation its prompt and its ids, and tokenises each message only a few times.

A chat template writes a whole conversation at once, and may rewrite earlier turns when a new one comes. So each turn is
rendered in an excerpt, without and with its new messages, and what changes there is changed in the previous prompt.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, takewhile

from claw.data.identity import continues
from claw.demonstrations.readers import GivenReply
from claw.messages import Message
from claw.records import Ids, Prompt
from claw.templates.template import Template, shared_length

MAX_WHOLE_REPLIES = 8  # up to this many are each rendered whole, since excerpts would save nothing

Encoded = tuple[Prompt, Ids]


def encode(template: Template, example: GivenReply) -> Encoded:
    return template.demonstration(example.messages, example.prefill.rstrip(" "), example.tools)


def encode_each(template: Template, examples: Sequence[GivenReply]) -> list[Encoded]:
    """Checks a few of the results against whole prompts. They differ if the template numbers its turns, say."""
    found = _from_excerpts(template, examples) if len(examples) > MAX_WHOLE_REPLIES else None
    if found:
        last = len(examples) - 1
        checked = (last >> halvings for halvings in range(last.bit_length()))  # the last, the middle, a quarter, ...
        if all(found[at] == encode(template, examples[at]) for at in checked):
            return found
    return [encode(template, example) for example in examples]


def _from_excerpts(template: Template, examples: Sequence[GivenReply]) -> list[Encoded] | None:
    found = [encode(template, examples[0])]
    for earlier, example in pairwise(examples):
        if example.tools != earlier.tools or not continues(example.messages, earlier.messages):
            return None
        new = example.messages[len(earlier.messages) :]
        excerpt = _excerpt(earlier.messages, new)
        before, _ = encode(template, replace(earlier, messages=excerpt))
        after, reply = encode(template, replace(example, messages=excerpt + new))
        shared = shared_length(before.ids, after.ids)
        previous = found[-1][0].ids
        rewritten = before.ids[shared:]
        kept = len(previous) - len(rewritten)
        if previous[kept:] != rewritten:
            return None
        found.append((replace(after, ids=previous[:kept] + after.ids[shared:]), reply))
    return found


def _excerpt(messages: list[Message], new: list[Message]) -> list[Message]:
    """The system messages, the last request, and as much of what followed it as the new messages may rewrite."""
    system = list(takewhile(lambda message: message["role"] == "system", messages))
    request = _last(messages, "user", len(messages))
    if request is None:
        return messages
    start = request + 1
    if not any(message["role"] == "user" for message in new):  # a new request may drop all reasoning since the last
        start = max(start, _last(messages, "assistant", len(messages) - 1) or 0)
    return [*system, messages[request], *messages[start:]]


def _last(messages: list[Message], role: str, before: int) -> int | None:
    return next((at for at in reversed(range(before)) if messages[at]["role"] == role), None)

"""Reads a conversation in a row, in OpenAI's format or ShareGPT's."""

from collections.abc import Callable
from typing import Any

from claw.envs.taskfiles.values import as_text, parse_nested
from claw.errors import ClawError
from claw.records import Message

ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
ROLES |= {"developer": "system", "human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
ROLES |= {"bot": "assistant", "observation": "tool"}
KEPT = ("name", "tool_call_id", "weight", "reasoning_content")

AsText = Callable[[Any], str]


def is_conversation(value: Any) -> bool:
    value = parse_nested(value) if isinstance(value, str) else value
    return bool(isinstance(value, list) and value and isinstance(value[0], dict) and {"role", "from"} & set(value[0]))


def as_messages(value: Any, place: str, text: AsText = as_text) -> list[Message]:
    """Returns the value as messages. A value that is not a conversation becomes one user message."""
    if not is_conversation(value):
        return [{"role": "user", "content": text(value)}]
    items = parse_nested(value) if isinstance(value, str) else value
    return [_message(one, f"{place}, message {number}", text) for number, one in enumerate(items, 1)]


def _message(given: Any, place: str, text: AsText) -> Message:
    # Arrow gives every message every key, with None where it had none.
    fields = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    role, content = str(fields.get("role", fields.get("from"))).strip(), fields.get("content", fields.get("value"))
    if role.lower() not in ROLES:
        raise ClawError(f"{place} has the role '{role[:40]}'. Give system, user, assistant or tool.")
    if content is None and not fields.get("tool_calls"):
        raise ClawError(f"{place} has no content. Fill it in, or remove the row.")
    message: Message = {"role": ROLES[role.lower()], "content": _content(content, place, text)}
    if calls := fields.get("tool_calls"):
        message["tool_calls"] = [_call(call, place) for call in (calls if isinstance(calls, list) else [calls])]
    return message | {key: fields[key] for key in KEPT if key in fields}


def _content(content: Any, place: str, text: AsText) -> str:
    if not isinstance(content, list):
        return text("" if content is None else content)
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    if not all(isinstance(one, str) for one in texts):
        raise ClawError(f"{place} has a part that is not text, such as a picture. Remove the part, or the row.")
    return "\n".join(map(text, texts))


def _call(call: Any, place: str) -> dict[str, Any]:
    """Parses the call's arguments, because chat templates take them as an object."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise ClawError(f'{place} has a broken tool call. Give {{"function": {{"name": ..., "arguments": ...}}}}.')
    arguments = function.get("arguments") or {}
    arguments = parse_nested(arguments) if isinstance(arguments, str) else arguments
    return call | {"function": function | {"arguments": arguments}}

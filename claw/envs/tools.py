"""Tool calls in a reply, and their results as the next state."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from claw import markup
from claw.envs.base import Observation
from claw.records import Tool

MAX_CALLS = 4  # in one reply
MALFORMED = 'Error: a call must be {"name": ..., "arguments": {...}}, between its tags.'


def describe_tool(name: str, description: str, parameters: Mapping[str, Any]) -> Tool:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def text_tool(name: str, description: str, argument: str) -> Tool:
    """A tool whose one argument is a string."""
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return describe_tool(name, description, parameters)


def answer_calls(reply: str, call: Callable[[str, dict[str, Any]], str]) -> list[str]:
    """The result of each call. There are none if the reply is a final one."""
    parsed = markup.parse(reply, tools=True, final=True)
    results = [call(one["name"], json.loads(one["arguments"])) for one in parsed.calls[:MAX_CALLS]]
    results += [f"Error: only the first {MAX_CALLS} calls of a reply are made."] * (len(parsed.calls) > MAX_CALLS)
    return results + [MALFORMED] * bool(markup.OPENING.search(parsed.content))


def shown_results(results: Sequence[str], tools: Sequence[Tool]) -> Observation:
    return Observation("\n".join(results), role="tool", tools=tools)

"""Reads reasoning and tool calls out of a reply's text, in Qwen's and in Kimi's markup."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

THINK, END_THINK = "<think>", "</think>"
QWEN, KIMI = "<tool_call>", "<|tool_call_begin|>"
KIMI_SECTION, KIMI_ARGUMENTS = "<|tool_calls_section_begin|>", "<|tool_call_argument_begin|>"
# What ends each block. Kimi's section marks are blocks with nothing in them.
BLOCKS = {QWEN: "</tool_call>", KIMI: "<|tool_call_end|>", KIMI_SECTION: "", "<|tool_calls_section_end|>": ""}
OPENING = re.compile("|".join(map(re.escape, BLOCKS)))
MARKS = {THINK, END_THINK, KIMI_ARGUMENTS, *BLOCKS, *BLOCKS.values()}


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[dict[str, str]] = field(default_factory=list)  # each a name, and its arguments as JSON text


def parse(text: str, tools: bool, whole: bool) -> Parsed:
    """Until the text is `whole`, what could still become markup is held back. So more text only ever adds."""
    parsed, start = Parsed(), text.lstrip()
    if start.startswith(THINK):
        reasoning, closed, text = start.removeprefix(THINK).partition(END_THINK)
        parsed.reasoning = (reasoning if closed or whole else held_back(reasoning, [END_THINK])).strip()
        text = text.lstrip()
    elif THINK.startswith(start) and not whole:
        return parsed
    while tools and (opening := OPENING.search(text)):
        closing, rest = BLOCKS[opening[0]], text[opening.end() :]
        if (end := rest.find(closing)) < 0:
            text = text if whole else text[: opening.start()]
            break
        parsed.content += text[: opening.start()]
        if call := closing and _read_call(opening[0], rest[:end]):
            parsed.calls.append(call)
        elif closing:  # a malformed call stays visible
            parsed.content += opening[0] + rest[:end] + closing
        text = rest[end + len(closing) :]
    parsed.content += text if whole or not tools else held_back(text, BLOCKS)
    if parsed.calls or not whole:
        parsed.content = parsed.content.rstrip()
    return parsed


def well_formed(text: str) -> str:
    """JSON can hold half an emoji, as when JavaScript cuts a string, and that cannot be tokenised or stored."""
    return text.encode(errors="replace").decode()


def held_back(text: str, marks: Iterable[str]) -> str:
    """Without the longest ending that one of the marks begins with."""
    begun = (size for mark in marks for size in range(1, len(mark)) if text.endswith(mark[:size]))
    return text[: len(text) - max(begun, default=0)]


def begin_call(template_source: str, name: str | None) -> str:
    """A prefill that leaves the model no way but to call a tool, or the one that is named."""
    if KIMI in template_source:
        return KIMI_SECTION + KIMI + (f"functions.{name}:0{KIMI_ARGUMENTS}" if name else "")
    return f'{QWEN}\n{{"name":' + (f' {json.dumps(name)}, "arguments":' if name else "")


def _read_call(opening: str, body: str) -> dict[str, str] | None:
    try:
        if opening == KIMI:
            label, _, given = body.partition(KIMI_ARGUMENTS)
            name, arguments = re.sub(r"^functions\.|:\d+$", "", label.strip()), json.loads(given)
        else:
            call: Any = json.loads(body)
            name, arguments = call["name"], call.get("arguments", {})
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if name and isinstance(name, str) and isinstance(arguments, dict):
            spelt = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            return {"name": well_formed(name), "arguments": well_formed(spelt)}
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    return None

"""Reads whole conversations to learn from, with the tools that they may call. Their text is kept as it is written."""

import logging
from collections.abc import Sequence
from typing import Any

from claw.envs.taskfiles.columns import ABSENT, Columns, find, has, name_list
from claw.envs.taskfiles.messages import as_messages, is_conversation
from claw.envs.taskfiles.questions import CONVERSATIONS, SAMPLED_ROWS, text_columns
from claw.envs.taskfiles.reading import read_rows
from claw.envs.taskfiles.rows import PackedRows, Row
from claw.envs.taskfiles.splits import splits_of
from claw.envs.taskfiles.values import as_text, is_blank, parse_nested
from claw.errors import ClawError
from claw.records import Message, Tool

log = logging.getLogger(__name__)

PAIRS = ("prompt", "completion"), ("question", "answer"), ("instruction", "output")  # a request, and its reply
WHOLE = [name for name in CONVERSATIONS if name != "prompt"]
READ = [*CONVERSATIONS, *(name for pair in PAIRS for name in pair), "system", "input", "tools"]
REMEDY = "Give a column of messages, or the columns prompt and completion."


def read_conversations(file: str) -> Sequence[Row]:
    """Each row's values are its `messages` and its `tools`."""
    columns = Columns([*PAIRS, *([name] for name in CONVERSATIONS)], READ, keeps_indents=True, remedy=REMEDY)
    rows, unread = PackedRows(), list[dict[str, Any]]()
    for row in read_rows(file, columns, None, splits_of(None, None)[0]):
        rows.append(Row(row.place, {"messages": _checked(_messages_in(row), row), "tools": tools_in(row)}))
        if len(unread) < SAMPLED_ROWS:
            unread.append({name: one for name, one in row.values.items() if not any(has([name], key) for key in READ)})
    if left_out := text_columns(unread):
        remedy = "If a reply depends on them, put them into its prompt."
        log.warning("The model is not shown these columns of %s: %s. %s", file, name_list(left_out), remedy)
    return rows


def conversation_in(row: Row, columns: Sequence[str] = CONVERSATIONS) -> list[Message]:
    found = next(filter(is_conversation, (find(row.values, name) for name in columns)), None)
    return as_messages(found, row.place, _as_written) if found else []


def tools_in(row: Row) -> list[Tool]:
    if (given := _filled(row, "tools")) is None:
        return []
    given = parse_nested(given) if isinstance(given, str) else given
    functions = [one.get("function", one) for one in given if isinstance(one, dict)] if isinstance(given, list) else []
    if given != [] and not (functions and all(isinstance(one, dict) and one.get("name") for one in functions)):
        raise ClawError(f'{row.place} has broken tools. Give a list of {{"name": ..., "parameters": ...}}.')
    return [{"type": "function", "function": function} for function in functions]


def _messages_in(row: Row) -> list[Message]:
    whole = conversation_in(row, WHOLE)
    messages = whole if whole and whole[-1]["role"] == "assistant" else _pair_in(row) or conversation_in(row)
    if not messages:
        raise ClawError(f"{row.place} has no conversation, only {name_list(row.values)}. {REMEDY}")
    if (system := _filled(row, "system")) is not None and messages[0]["role"] != "system":
        return [{"role": "system", "content": _as_written(system)}, *messages]
    return messages


def _pair_in(row: Row) -> list[Message]:
    """Only the reply is learned, even if the request holds earlier ones."""
    names = next((pair for pair in PAIRS if all(find(row.values, name) is not ABSENT for name in pair)), None)
    if names is None:
        return []
    request, reply = (_filled(row, name) for name in names)
    if request is None or reply is None:
        raise ClawError(f"{row.place} lacks its {' or its '.join(names)}. Fill it in, or remove the row.")
    asked = as_messages(request, row.place, _as_written)
    if (more := _filled(row, "input")) is not None:  # Alpaca's layout
        asked[-1]["content"] += f"\n\n{_as_written(more)}"
    replies = reply if is_conversation(reply) else [{"role": "assistant", "content": reply}]
    unlearned = (one | {"weight": 0} if one["role"] == "assistant" else one for one in asked)
    return [*unlearned, *as_messages(replies, row.place, _as_written)]


def _checked(messages: list[Message], row: Row) -> list[Message]:
    roles = [message["role"] for message in messages]
    later = messages[roles.index("user") :] if "user" in roles else []
    replies = [message for message in later if message["role"] == "assistant" and message.get("weight", 1)]
    calls = [call["function"] for reply in replies for call in reply.get("tool_calls", ())]
    problems = {
        "has no assistant's reply to a user": not replies,
        "has an empty reply": any(not (reply["content"].strip() or reply.get("tool_calls")) for reply in replies),
        "has a call with no name": not all(isinstance(call["name"], str) and call["name"] for call in calls),
        "has a call whose arguments are no JSON object": not all(isinstance(call["arguments"], dict) for call in calls),
        "is labelled as a bad reply": str(_filled(row, "label")).lower() == "false",
    }
    if problem := next(filter(problems.get, problems), None):
        raise ClawError(f"{row.place} {problem}. Fix it, or remove the row.")
    return messages


def _filled(row: Row, column: str) -> Any:
    value = find(row.values, column)
    return None if value is ABSENT or is_blank(value) else value


def _as_written(value: Any) -> str:
    return value if isinstance(value, str) else as_text(value)

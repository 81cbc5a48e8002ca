"""Reads whole conversations, with the tools that they may call."""

from collections.abc import Sequence

from claw.envs.taskfiles.columns import ABSENT, Columns, find, name_list
from claw.envs.taskfiles.messages import as_messages, is_conversation
from claw.envs.taskfiles.questions import CONVERSATIONS
from claw.envs.taskfiles.reading import read_rows
from claw.envs.taskfiles.rows import PackedRows, Row
from claw.envs.taskfiles.splits import splits_of
from claw.envs.taskfiles.values import as_text, is_blank, parse_nested
from claw.errors import ClawError
from claw.records import Message, Tool

PAIRS = ("prompt", "completion"), ("question", "answer")  # columns that hold a request and its reply


def read_conversations(file: str) -> Sequence[Row]:
    """Each row's values are its `messages` and its `tools`."""
    columns = Columns([*PAIRS, *([name] for name in CONVERSATIONS)], *zip(*PAIRS, strict=True))
    rows = PackedRows()
    for row in read_rows(file, columns, None, splits_of(None, None)[0]):
        whole = conversation_in(row, [name for name in CONVERSATIONS if name != "prompt"])
        messages = whole if whole and whole[-1]["role"] == "assistant" else _pair_in(row) or conversation_in(row)
        if not messages:
            remedy = "Give a column of messages, or the columns prompt and completion."
            raise ClawError(f"{row.place} has no conversation, only {name_list(row.values)}. {remedy}")
        roles = [message["role"] for message in messages]
        if "user" not in roles or "assistant" not in roles[roles.index("user") :]:
            raise ClawError(f"{row.place} has no assistant's reply to a user. Add one, or remove the row.")
        rows.append(Row(row.place, {"messages": messages, "tools": tools_in(row)}))
    return rows


def conversation_in(row: Row, columns: Sequence[str] = CONVERSATIONS) -> list[Message]:
    found = next(filter(is_conversation, (find(row.values, name) for name in columns)), None)
    return as_messages(found, row.place) if found else []


def tools_in(row: Row) -> list[Tool]:
    given = find(row.values, "tools")
    if given is ABSENT or is_blank(given):
        return []
    given = parse_nested(given) if isinstance(given, str) else given
    functions = [one.get("function", one) for one in given if isinstance(one, dict)] if isinstance(given, list) else []
    if not functions or not all(isinstance(one, dict) and "name" in one for one in functions):
        raise ClawError(f'{row.place} has broken tools. Give a list of {{"name": ..., "parameters": ...}}.')
    return [{"type": "function", "function": function} for function in functions]


def _pair_in(row: Row) -> list[Message]:
    """Only the reply is learned, even if the request holds earlier ones."""
    for names in PAIRS:
        request, reply = (find(row.values, name) for name in names)
        if request is ABSENT or reply is ABSENT:
            continue
        if is_blank(request) or is_blank(reply):
            raise ClawError(f"{row.place} lacks its {' or its '.join(names)}. Fill it in, or remove the row.")
        replies = as_messages(reply, row.place) if is_conversation(reply) else []
        unlearned = [
            one | {"weight": 0} if one["role"] == "assistant" else one for one in as_messages(request, row.place)
        ]
        return [*unlearned, *(replies or [{"role": "assistant", "content": as_text(reply)}])]
    return []

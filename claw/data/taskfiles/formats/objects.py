"""Reads JSON and JSONL."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from claw.data.taskfiles.columns import Columns
from claw.data.taskfiles.rows import Row
from claw.data.taskfiles.splits import SplitChoice
from claw.errors import ClawError

NOT_SPACE = re.compile(r"[^ \t\r\n]")


def read_json(text: str, path: Path, columns: Columns, split: SplitChoice, may_wrap: bool) -> Iterator[Row]:
    """Reads one list, an object whose lists are splits, or a sequence of objects."""
    documents = _documents(text, path)
    source = str(path)
    first = list(islice(documents, 2))
    rows: Iterator[Row] = chain(first, documents)
    document: Any = first[0].values if len(first) == 1 else None
    lists = _splits(document, columns) if may_wrap else {}
    if lists:
        name = split.choose(list(lists), path)
        document = lists[name]
        if len(lists) > 1:
            source = f"{path}, {name}"
    else:
        split.expect_none(path)
    if isinstance(document, list):
        rows = (Row(f"{source}, item {number}", item) for number, item in enumerate(document, 1))
    for row in rows:
        if not isinstance(row.values, dict):
            raise ClawError(f'{row.place} is not an object. Write each task as {{"name": value, ...}}.')
        yield row


def _documents(text: str, path: Path) -> Iterator[Row]:
    """Yields each top-level value with its line. One may span several lines."""
    start = 0
    line = 1
    decoder = json.JSONDecoder()
    found = NOT_SPACE.search(text)
    while found:
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            document, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            place = getattr(error, "lineno", line)
            cause = getattr(error, "msg", "it is too deep or too long")
            raise ClawError(f"{path}, line {place} is not JSON: {cause}.") from error
        yield Row(f"{path}, line {line}", document)
        found = NOT_SPACE.search(text, end)


def _splits(document: Any, columns: Columns) -> dict[str, list[Any]]:
    """Returns an object's lists of objects, unless the object is itself a task whose lists are, say, messages."""
    if not isinstance(document, dict):
        return {}
    lists = {name: one for name, one in document.items() if one and isinstance(one, list) and isinstance(one[0], dict)}
    is_task = columns.are_in(document) and not any(columns.are_in(one[0]) for one in lists.values())
    return {} if is_task else lists

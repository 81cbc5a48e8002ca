"""Finds the header and the task rows of a table from a text file or a sheet."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from claw.envs.taskfiles import cells as spreadsheet
from claw.envs.taskfiles.columns import Columns, has_column, match_name, missing_column_error, plain_name
from claw.envs.taskfiles.rows import Row
from claw.errors import ClawError

log = logging.getLogger(__name__)

HEADER_WITHIN = 30  # rows

Record = tuple[int, list[Any]]  # a line's number, and its cells


class Header(NamedTuple):
    """The row that names the columns."""

    lines: str  # the start of a location in a message, such as "tasks.csv, line"
    line: int
    names: list[str]
    delimiter: str  # empty for a sheet

    @property
    def place(self) -> str:
        return f"{self.lines} {self.line}"


def find_header(tops: Mapping[str, Sequence[Record]], lines: str, columns: Columns) -> Header:
    """Returns the first row that names the columns or, if none are wanted, the first row of the usual width.

    `tops` maps each delimiter to the first rows as that delimiter splits them.
    """
    usual = {one: Counter(width(cells) for _, cells in top).most_common(1)[0] for one, top in tops.items() if top}
    likeliest = sorted(usual, key=lambda one: (usual[one][0] > 1, usual[one][1]), reverse=True)
    headers = [Header(lines, line, cells, one) for one in likeliest for line, cells in tops[one]]
    fitting = next(header for header in headers if width(header.names) >= usual[header.delimiter][0])
    if not columns.headers:
        return _check_guessed_header(fitting)
    for wanted in columns.headers:
        for header in headers:
            if all(has_column(header.names, column) for column in wanted):
                return header
    missing = next(column for column in columns.headers[0] if not has_column(fitting.names, column))
    raise missing_column_error(fitting.place, missing, fitting.names)


def read_table(records: Iterable[Record], header: Header, columns: Columns) -> Iterator[Row]:
    names = [name.strip() for name in header.names]
    _refuse_duplicates(names, [*columns.shown, *columns.references] or names, header.place)
    plain, wide, rows = list(map(plain_name, names)), width(names), []
    for line, cells in records:
        is_header = len(cells) == len(plain) and all(map(_is_named, cells, plain))  # joined files repeat it
        if line <= header.line or is_header:
            continue
        if width(cells[wide:]):
            remedy = f"Quote text that holds {header.delimiter!r}" if header.delimiter else "Name their column"
            raise ClawError(f"{header.lines} {line} has more cells than the header. {remedy}.")
        cells = [cell.strip().strip("\0") if isinstance(cell, str) else cell for cell in cells] + [""] * len(names)
        values = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        rows.append(Row(f"{header.lines} {line}", values))
    shown = [name for column in columns.shown if (name := match_name(names, column))]
    references = [name for column in columns.references if (name := match_name(names, column))]
    spreadsheet.refuse_totals(rows)
    spreadsheet.refuse_errors(rows, [*shown, *references] if columns.headers else None)
    for name in references:
        spreadsheet.resolve_numbers(rows, name, header.delimiter)
        spreadsheet.read_lists(rows, name)
    rows.reverse()
    return (rows.pop() for _ in range(len(rows)))  # frees each row as soon as the caller has packed it


def width(cells: Sequence[Any]) -> int:
    place = len(cells)
    while place and not str(cells[place - 1]).strip():
        place -= 1
    return place


def _check_guessed_header(header: Header) -> Header:
    names = ", ".join(header.names)[:200]
    if any(cell.strip().replace(".", "").isdigit() for cell in header.names):
        raise ClawError(f"{header.place} holds a number, so it is no header: {names}. Begin with the columns' names.")
    if header.line > 1:
        log.warning("%s is read as the header, and the lines above it are left out: %s", header.place, names)
    return header


def _refuse_duplicates(names: Sequence[str], used: Sequence[str], place: str) -> None:
    counts = Counter(map(plain_name, names))
    if twice := [name for name in map(plain_name, used) if name and counts[name] > 1]:
        raise ClawError(f"{place} names the column '{twice[0]}' twice. Rename one.")


def _is_named(cell: Any, name: str) -> bool:
    return plain_name(str(cell)) == name

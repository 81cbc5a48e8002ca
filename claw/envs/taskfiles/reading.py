"""Tells what kind of source a name is, and hands it to that kind's reader."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from claw.envs.taskfiles import arrow, cache
from claw.envs.taskfiles.columns import ABSENT, Columns, find, lacking, spelling, unfilled
from claw.envs.taskfiles.delimited import read_delimited
from claw.envs.taskfiles.objects import read_json
from claw.envs.taskfiles.rows import Row
from claw.envs.taskfiles.splits import Split
from claw.envs.taskfiles.text import read_text
from claw.envs.taskfiles.values import is_blank
from claw.envs.taskfiles.workbooks import read_workbook
from claw.errors import ClawError

MAX_BYTES = 2**30
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


def read_tasks(
    file: str, columns: Sequence[str] = (), encoding: str | None = None, split: Split | None = None
) -> list[Row]:
    """Each row has a value under each of `columns`, however the file spells it. Those after the first are answers."""

    def read() -> list[Row]:
        wanted = Columns([columns] if columns else (), columns[:1], columns[1:])
        return [_renamed(row, columns) for row in read_rows(file, wanted, encoding, split or Split())]

    return cache.once(file, (tuple(columns), encoding, split), read)


def read_rows(file: str, columns: Columns, encoding: str | None, split: Split) -> Iterator[Row]:
    """The rows as the file has them. Nothing is cached."""
    rows = (row for row in _read(file, columns, encoding, split) if not is_blank(row.values))
    if (first := next(rows, None)) is None:
        raise ClawError(f"{file} holds no tasks.")
    return chain([first], rows)


def _read(file: str, columns: Columns, encoding: str | None, split: Split) -> Iterable[Row]:
    path = Path(file).expanduser()
    if path.is_dir():
        return arrow.read_folder(path, split)
    if not path.is_file():
        if arrow.is_on_hub(file):
            return arrow.read_hub(file, split)
        raise ClawError(f"There is no file {path}. Give a CSV, TSV, Excel, JSON, JSONL or Parquet file.")
    if path.stat().st_size > MAX_BYTES:
        raise ClawError(f"{path} is over {MAX_BYTES // 2**20} MiB. Give a part of it.")
    with path.open("rb") as opened:
        start = opened.read(4)
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        return read_workbook(path, columns, split)
    if start == b"PAR1" or path.suffix.lower() == ".parquet":
        split.expect_none(path)
        return arrow.read_parquet(path)
    text, suffix = read_text(path, start, encoding, MAX_BYTES)
    if suffix in JSON_SUFFIXES or text[:1000].lstrip().startswith(('{"', "[{")):
        return read_json(text, path, columns, split, may_wrap=suffix == ".json")
    split.expect_none(path)
    return read_delimited(text, path, columns)


def _renamed(row: Row, columns: Sequence[str]) -> Row:
    found = {column: find(row.values, column) for column in columns}
    for column, value in found.items():
        if value is ABSENT:
            raise lacking(row.place, column, row.values)
        if is_blank(value):
            raise unfilled(row.place, column)
        row.values.pop(spelling(row.values, column) or column, None)
    row.values.update(found)
    return row

"""Reads a file of tasks, as people really save them. What cannot be read is refused with its line and the cause."""

import csv
import io
import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from claw.errors import ClawError, first_line

log = logging.getLogger(__name__)

MAX_BYTES = 2**30
DELIMITERS = ",;\t|"
HEADER_WITHIN = 30  # rows

csv.field_size_limit(MAX_BYTES)


class Row(NamedTuple):
    place: str  # such as "tasks.csv, line 3"
    values: dict[str, Any]


def read_tasks(file: str, columns: Sequence[str] = (), encoding: str | None = None) -> list[Row]:
    """Each row has a value under each of `columns`, however the file spells that name."""
    path = Path(file).expanduser()
    if not path.is_file():
        raise ClawError(f"There is no file {path}. Set env.tasks to a CSV, TSV, JSON, JSONL or Parquet file.")
    if path.stat().st_size > MAX_BYTES:
        raise ClawError(f"{path} is over {MAX_BYTES // 2**20} MiB. Give a part of it.")
    return _read(path, tuple(columns), encoding, path.stat().st_mtime_ns)


def seeds_of_test_rows(test_rows: Sequence[Row]) -> range:
    """Training never draws a negative seed."""
    return range(-len(test_rows), 0)


def row_for(seed: int, rows: Sequence[Row], test_rows: Sequence[Row]) -> Row:
    return test_rows[seed] if seed in seeds_of_test_rows(test_rows) else rows[seed % len(rows)]


@lru_cache(maxsize=4)
def _read(path: Path, columns: tuple[str, ...], encoding: str | None, _changed: int) -> list[Row]:
    data = path.read_bytes()
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ClawError(f"{path} is a workbook or an archive. Save or unpack it as CSV.")
    if data.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        found = _parquet(path)
    else:
        text = _decode(data, encoding, path)
        is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith(('{"', "[{"))
        found = _json(text, path) if is_json else _table(text, columns, path)
    rows = [_with_columns(row, columns) for row in found if not _is_blank(row.values)]
    if not rows:
        raise ClawError(f"{path} holds no tasks.")
    return rows


def _decode(data: bytes, encoding: str | None, path: Path) -> str:
    try:
        return data.decode(encoding or json.detect_encoding(data)).lstrip("\ufeff")
    except LookupError as error:
        raise ClawError(f"There is no encoding '{encoding}'. Set env.encoding to one such as cp1251.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        # With any whole UTF-8 character in it, the file is of mixed origin, and no one encoding reads it.
        if encoding is None and data.decode(errors="ignore").isascii():
            with suppress(UnicodeDecodeError):
                text = data.decode("cp1252")
                log.warning("%s is not UTF-8, so it is read as Windows-1252. If it is not, set env.encoding.", path)
                return text
        problem = f"{path}, line {line} is not {error.encoding} text."
        raise ClawError(f"{problem} Save the file as UTF-8, or set env.encoding.") from error


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        records = pyarrow.parquet.read_table(path).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise ClawError(f"{path} is no whole Parquet file: {first_line(error)}") from error
    for number, record in enumerate(json.loads(json.dumps(records, default=str)), 1):
        yield Row(f"{path}, row {number}", record)


def _json(text: str, path: Path) -> Iterator[Row]:
    """One list, an object that holds one list of objects, or objects one after another."""
    documents, start, line, decoder = [], 0, 1, json.JSONDecoder()
    while (begin := json.decoder.WHITESPACE.match(text, start).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", start, begin)
        try:
            document, start = decoder.raw_decode(text, begin)
        except (ValueError, RecursionError) as error:
            place, cause = getattr(error, "lineno", line), getattr(error, "msg", "it is too deep or too long")
            raise ClawError(f"{path}, line {place} is not JSON: {cause}.") from error
        documents.append(Row(f"{path}, line {line}", document))
        line += text.count("\n", begin, start)
    whole: Any = documents[0].values if len(documents) == 1 else None
    if isinstance(whole, dict) and path.suffix.lower() == ".json":
        lists = [value for value in whole.values() if value and isinstance(value, list) and isinstance(value[0], dict)]
        whole = lists[0] if len(lists) == 1 else whole
    if isinstance(whole, list):
        documents = [Row(f"{path}, item {number}", item) for number, item in enumerate(whole, 1)]
    for row in documents:
        if not isinstance(row.values, dict):
            raise ClawError(f'{row.place} is not an object. Write each task as {{"name": value, ...}}.')
        yield row


def _table(text: str, columns: Sequence[str], path: Path) -> Iterator[Row]:
    delimiter, header_line, header = _find_header(text, columns, path)
    names = [_name(cell) for cell in header]
    if twice := [name for name in names if name and names.count(name) > 1 and name in map(_name, columns or header)]:
        raise ClawError(f"{path}, line {header_line} names the column '{twice[0]}' twice. Rename one.")
    for line, cells in _records(text, delimiter, path, strict_after=header_line):
        if line <= header_line or list(map(_name, cells)) == names:
            continue
        if any(cell.strip() for cell in cells[_width(header) :]):
            raise ClawError(f"{path}, line {line} has more cells than the header. Quote text that holds {delimiter!r}.")
        values = {name.strip(): cell.strip() for name, cell in zip(header, cells + [""] * len(header), strict=False)}
        yield Row(f"{path}, line {line}", {name: value for name, value in values.items() if name})


def _find_header(text: str, columns: Sequence[str], path: Path) -> tuple[str, int, list[str]]:
    """The first row that names the columns. With none to look for, the first row of the usual width."""
    tops = {one: list(islice(_records(text, one, path), HEADER_WITHIN)) for one in DELIMITERS}
    if not tops[","]:
        raise ClawError(f"{path} holds no tasks.")
    usual = {one: Counter(_width(cells) for _, cells in top).most_common(1)[0] for one, top in tops.items() if top}
    likeliest = sorted(usual, key=lambda one: (usual[one][0] > 1, usual[one][1]), reverse=True)
    headers = [(one, line, cells) for one in likeliest for line, cells in tops[one]]
    fitting = next(header for header in headers if _width(header[2]) >= usual[header[0]][0])
    if not columns:
        place, names = f"{path}, line {fitting[1]}", ", ".join(fitting[2])[:200]
        if any(cell.strip().replace(".", "").isdigit() for cell in fitting[2]):
            raise ClawError(f"{place} holds a number, so it is no header: {names}. Begin with the columns' names.")
        if fitting[1] > 1:
            log.warning("%s is read as the header, and the lines above it are left out: %s", place, names)
        return fitting
    for header in headers:
        if set(map(_name, columns)) <= set(map(_name, header[2])):
            return header
    raise _lacks(f"{path}, line {fitting[1]}", columns, fitting[2])


def _records(text: str, delimiter: str, path: Path, strict_after: int | None = None) -> Iterator[tuple[int, list[str]]]:
    """Rows that are not empty, each with its first line. An open quote would swallow the rows after it."""
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict_after is not None)
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if strict_after is None or line <= strict_after:
                continue
            problem = f"{path}, line {line} has a quote out of place ({error})."
            raise ClawError(f"{problem} Put the whole cell in quotes, and double those inside it.") from error
        if _width(cells):
            yield line, cells


def _with_columns(row: Row, columns: Sequence[str]) -> Row:
    spelt = {_name(name): name for name in row.values}
    if any(_name(column) not in spelt for column in columns):
        raise _lacks(row.place, columns, list(row.values))
    for column in columns:
        row.values[column] = row.values.pop(column if column in row.values else spelt[_name(column)])
        if _is_blank(row.values[column]):
            raise ClawError(f"{row.place} has no {column}. Fill it in, or remove the row.")
    return row


def _lacks(place: str, columns: Sequence[str], found: Sequence[str]) -> ClawError:
    missing = next(column for column in columns if _name(column) not in map(_name, found))
    offered = ", ".join(repr(name[:40]) for name in found[:12])
    return ClawError(
        f"{place} has no '{missing}', only {offered}. Rename one, or name it with env.question or env.answer."
    )


def _is_blank(value: Any) -> bool:
    if isinstance(value, dict):
        return all(one is None or one == "" for one in value.values())
    if isinstance(value, list):
        return not value or any(one is None or one == "" for one in value)
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def _name(cell: str) -> str:
    return " ".join(cell.replace("_", " ").replace("-", " ").casefold().split())


def _width(cells: Sequence[str]) -> int:
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)

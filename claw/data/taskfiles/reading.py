"""Detects a task source's format, unpacks and decodes it if it is text, and passes it to that format's reader."""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from claw.data.taskfiles import cache
from claw.data.taskfiles.columns import Columns
from claw.data.taskfiles.formats import arrow
from claw.data.taskfiles.formats.objects import read_json
from claw.data.taskfiles.formats.tables import read_delimited, read_workbook
from claw.data.taskfiles.rows import Row
from claw.data.taskfiles.splits import SplitChoice
from claw.data.taskfiles.values import is_blank
from claw.errors import ClawError, first_line

log = logging.getLogger(__name__)

CODECS = {b"\x1f\x8b\x08": "gzip", b"BZh": "bz2", b"\x28\xb5\x2f": "zstd"}  # by a file's first bytes
PACKED_SUFFIXES = (".gz", ".bz2", ".zst")
MAX_BYTES = 2**30
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


def read_tasks(file: str, encoding: str | None = None, split: SplitChoice | None = None) -> list[Row]:
    """Returns whole rows, for a caller that does not know the columns. The result is cached."""
    return cache.once(
        file, (encoding, split), lambda: list(read_rows(file, Columns(), encoding, split or SplitChoice()))
    )


def read_rows(file: str, columns: Columns, encoding: str | None, split: SplitChoice) -> Iterator[Row]:
    """Yields the rows as the file has them, without caching."""
    rows = (row for row in _read(file, columns, encoding, split) if not is_blank(row.values))
    first = next(rows, None)
    if first is None:
        raise ClawError(f"{file} holds no tasks.")
    return chain([first], rows)


def _read(file: str, columns: Columns, encoding: str | None, split: SplitChoice) -> Iterable[Row]:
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
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):  # a zip file, as .xlsx and .ods are, or an .xls
        return read_workbook(path, columns, split)
    if start == b"PAR1" or path.suffix.lower() == ".parquet":
        split.expect_none(path)
        return arrow.read_parquet(path)
    codec = CODECS.get(start[:3])
    text = _decode(_unpack(path, codec) if codec else path.read_bytes(), encoding, path)
    unpacked = Path(path.stem) if path.suffix.lower() in PACKED_SUFFIXES else path
    suffix = unpacked.suffix.lower()
    if suffix in JSON_SUFFIXES or text[:1000].lstrip().startswith(('{"', "[{")):
        return read_json(text, path, columns, split, may_wrap=suffix == ".json")
    split.expect_none(path)
    return read_delimited(text, path, columns)


def _unpack(path: Path, codec: str) -> bytes:
    import pyarrow

    try:
        with path.open("rb") as file:
            data = pyarrow.input_stream(file, compression=codec).read(MAX_BYTES + 1)
    except (pyarrow.ArrowException, OSError) as error:
        problem = f"{path} is not a complete {codec} file: {first_line(error)}."
        raise ClawError(f"{problem} Fetch or pack it again.") from error
    if len(data) > MAX_BYTES:
        raise ClawError(f"{path} unpacks to over {MAX_BYTES // 2**20} MiB. Give a part of it.")
    return data


def _decode(data: bytes, encoding: str | None, path: Path) -> str:
    try:
        return data.decode(encoding or json.detect_encoding(data)).lstrip("\ufeff")
    except LookupError as error:
        raise ClawError(f"There is no encoding '{encoding}'. Set env.encoding to one such as cp1251.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        # A file that also has valid UTF-8 characters mixes encodings, so no single fallback can read it.
        if encoding is None and data.decode(errors="ignore").isascii():
            with suppress(UnicodeDecodeError):
                text = data.decode("cp1252")
                log.warning("%s is not UTF-8, so it is read as Windows-1252. If it is not, set env.encoding.", path)
                return text
        problem = f"{path}, line {line} is not {error.encoding} text."
        raise ClawError(f"{problem} Save the file as UTF-8, or set env.encoding.") from error

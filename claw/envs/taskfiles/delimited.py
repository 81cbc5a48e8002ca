"""Reads CSV, TSV and other delimited text."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from claw.envs.taskfiles.columns import Columns
from claw.envs.taskfiles.rows import Row
from claw.envs.taskfiles.tables import HEADER_WITHIN, Record, find_header, read_table, width
from claw.errors import ClawError

DELIMITERS = ",;\t|"
LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")

csv.field_size_limit(2**30)


def read_delimited(text: str, path: Path, columns: Columns) -> Iterator[Row]:
    tops = {one: list(islice(_records(text, one, path), HEADER_WITHIN)) for one in DELIMITERS}
    if not tops[","]:
        raise ClawError(f"{path} holds no tasks.")
    header = find_header(tops, f"{path}, line", columns)
    return read_table(_records(text, header.delimiter, path, strict_after=header.line), header, columns)


def _records(text: str, delimiter: str, path: Path, strict_after: int | None = None) -> Iterator[Record]:
    """Yields each non-empty row with its line number. Strict parsing keeps an open quote from swallowing rows."""
    lines = (found[1] + "\n" for found in LINE.finditer(text))  # a StringIO would take four bytes a letter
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
        if width(cells) and cells != ["```"]:  # the end of a table that was copied from a chat
            yield line, cells

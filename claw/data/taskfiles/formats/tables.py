"""Reads a table of tasks from delimited text (CSV, TSV) or a workbook, and finds its header row."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from operator import eq
from pathlib import Path
from typing import Any, NamedTuple

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from claw.data.taskfiles.columns import Columns, has, match_name, no_column_error, plain_name
from claw.data.taskfiles.formats import cells as spreadsheet
from claw.data.taskfiles.rows import Row
from claw.data.taskfiles.splits import SplitChoice
from claw.data.taskfiles.values import to_json_text
from claw.errors import ClawError, first_line

log = logging.getLogger(__name__)

HEADER_WITHIN = 30  # rows
DELIMITERS = ",;\t|"
LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")
QUESTION_MARKS = "?", "\N{FULLWIDTH QUESTION MARK}", "\N{ARABIC QUESTION MARK}"
EXACT_BELOW = 10**15  # a spreadsheet keeps 15 digits

Record = tuple[int, list[Any]]  # a line's number, and its cells

csv.field_size_limit(2**30)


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
    widths = {}  # each delimiter's commonest number of cells
    agreeing = {}  # and how many rows have that many
    for delimiter, top in tops.items():
        if top:
            widths[delimiter], agreeing[delimiter] = Counter(width(cells) for _, cells in top).most_common(1)[0]
    likeliest = sorted(widths, key=lambda one: (widths[one] > 1, agreeing[one]), reverse=True)
    if widths.get("\t", 0) > 1 and agreeing["\t"] >= agreeing[likeliest[0]]:  # no sentence has a tab, so it wins a tie
        likeliest.insert(0, "\t")
    headers = [Header(lines, line, cells, one) for one in likeliest for line, cells in tops[one]]
    fitting = next(header for header in headers if width(header.names) >= widths[header.delimiter])
    if not columns.headers:
        return _check_guessed_header(fitting)
    for wanted in columns.headers:
        for header in headers:
            if all(has(header.names, column) for column in wanted):
                return header
    rows = [cells[: width(cells)] for line, cells in tops[fitting.delimiter] if line >= fitting.line]
    if columns.unnamed and _are_tasks(rows):
        reading = " and ".join(columns.unnamed)
        log.warning(
            "%s is no header, so the columns are read as %s. If that is wrong, add one.", fitting.place, reading
        )
        return fitting._replace(line=fitting.line - 1, names=list(columns.unnamed))
    missing = next(column for column in columns.headers[0] if not has(fitting.names, column))
    remedy = f"If that line is a task, add a line above it that names the columns. If not: {columns.remedy}"
    raise no_column_error(fitting.place, missing, fitting.names, remedy)


def _are_tasks(rows: Sequence[Sequence[str]]) -> bool:
    """Whether the rows are plainly a question and then its answer, and the first of them is one too."""
    pairs = [row for row in rows if len(row) == 2]
    if len(pairs) < 2 or pairs[0] != rows[0]:
        return False
    questions, answers = ([cell.strip() for cell in column] for column in zip(*pairs, strict=True))
    asking = [question.endswith(QUESTION_MARKS) for question in questions]
    is_number = [any(map(str.isdigit, cell)) and not any(map(str.isalpha, cell)) for cell in answers]
    has_no_header = (all(asking) or all(is_number) or answers[0] in answers[1:]) and questions[0] not in questions[1:]
    is_question_first = all(asking) or sum(map(len, questions)) > sum(map(len, answers))
    return has_no_header and is_question_first and not questions[0].isdigit()  # pandas numbers unnamed columns


def read_table(records: Iterable[Record], header: Header, columns: Columns) -> Iterator[Row]:
    names = [name.strip() for name in header.names]
    plain = list(map(plain_name, names))
    counts = Counter(plain)
    for name in map(plain_name, [*columns.shown, *columns.references] or names):
        if name and counts[name] > 1:
            raise ClawError(f"{header.place} names the column '{name}' twice. Rename one.")
    wide = width(names)
    rows = []
    for line, cells in records:
        is_header = len(cells) == len(plain) and all(map(eq, map(plain_name, map(str, cells)), plain))
        if line <= header.line or is_header:  # joined files repeat the header
            continue
        if width(cells[wide:]):
            remedy = f"Quote text that holds {header.delimiter!r}" if header.delimiter else "Name their column"
            raise ClawError(f"{header.lines} {line} has more cells than the header. {remedy}.")
        cells = [_trimmed(cell, columns) if isinstance(cell, str) else cell for cell in cells] + [""] * len(names)
        values = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        rows.append(Row(f"{header.lines} {line}", values))
    shown = _present(names, columns.shown)
    references = _present(names, columns.references)
    spreadsheet.refuse_totals(rows)
    spreadsheet.refuse_errors(rows, [*shown, *references] if columns.headers else None)
    for name in references:
        spreadsheet.resolve_numbers(rows, name, header.delimiter)
        spreadsheet.read_lists(rows, name)
    rows.reverse()
    return (rows.pop() for _ in range(len(rows)))  # frees each row as soon as the caller has packed it


def _trimmed(cell: str, columns: Columns) -> str:
    keeps_indent = columns.keeps_indents and "\n" in cell.strip()
    cell = cell.rstrip() if keeps_indent else cell.strip()
    return cell.strip("\0")


def width(cells: Sequence[Any]) -> int:
    """The number of cells, not counting empty ones at the end."""
    place = len(cells)
    while place and not str(cells[place - 1]).strip():
        place -= 1
    return place


def _check_guessed_header(header: Header) -> Header:
    names = ", ".join(header.names)[:200]
    if any(cell.strip().replace(".", "").isdigit() for cell in header.names):
        raise ClawError(f"{header.place} holds a number, so it is not a header: {names}. Begin with the column names.")
    if header.line > 1:
        log.warning("%s is read as the header, and the lines above it are left out: %s", header.place, names)
    return header


def _present(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """The wanted columns that the table has, as it spells them."""
    return list(filter(None, (match_name(names, column) for column in wanted)))


def read_delimited(text: str, path: Path, columns: Columns) -> Iterator[Row]:
    tops = {one: list(islice(_csv_records(text, one, path), HEADER_WITHIN)) for one in DELIMITERS}
    if not tops[","]:
        raise ClawError(f"{path} holds no tasks.")
    header = find_header(tops, f"{path}, line", columns)
    return read_table(_csv_records(text, header.delimiter, path, strict_after=header.line), header, columns)


def _csv_records(text: str, delimiter: str, path: Path, strict_after: int | None = None) -> Iterator[Record]:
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
        if width(cells) and cells != ["```"]:  # a code fence, after a table that was copied from a chat
            yield line, cells


def read_workbook(path: Path, columns: Columns, split: SplitChoice) -> Iterable[Row]:
    try:
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        offered = [one.name for one in book.sheets_metadata if split.name or one.visible == SheetVisibleEnum.Visible]
        sheets = {name: book.get_sheet_by_name(name) for name in offered}
        names = [name for name in offered if sheets[name].height]
        if columns.headers and not split.name:
            # If no sheet has the columns, read the longest, so that the error names what it lacks.
            longest = sorted(names, key=lambda name: sheets[name].height)[-1:]
            names = [name for name in names if _has_header(sheets[name], columns)] or longest
        name = split.choose(names, path)
        grid = sheets[name].to_python(skip_empty_area=False)
    except CalamineError as error:
        problem = f"{path} cannot be read as a workbook ({first_line(error)})."
        raise ClawError(f"{problem} Unpack it if it is an archive, or save it again with no password.") from error
    records = [(line, list(map(_value, cells))) for line, cells in enumerate(grid, 1) if width(cells)]
    if not records:
        return []
    top = [(line, list(map(str, cells))) for line, cells in records[:HEADER_WITHIN]]
    return read_table(records, find_header({"": top}, f"{path}, sheet {name}, row", columns), columns)


def _has_header(sheet: Any, columns: Columns) -> bool:
    """Checks that the sheet holds tasks, so that a sheet of notes is not offered as a split."""
    return any(columns.are_in(list(map(str, cells))) for cells in sheet.to_python(nrows=HEADER_WITHIN))


def _value(cell: Any) -> Any:
    """Keeps a number numeric, so that no locale applies to it. calamine reads an error cell as empty."""
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() and abs(cell) < EXACT_BELOW else float(f"{cell:.15g}")
    return cell if isinstance(cell, str | int) else to_json_text(cell)

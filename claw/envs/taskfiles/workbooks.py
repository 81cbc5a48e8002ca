"""Reads Excel and LibreOffice workbooks."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from claw.envs.taskfiles.columns import Columns
from claw.envs.taskfiles.rows import Row
from claw.envs.taskfiles.splits import Split
from claw.envs.taskfiles.tables import HEADER_WITHIN, find_header, read_table, width
from claw.envs.taskfiles.values import to_json_text
from claw.errors import ClawError, first_line

EXACT_BELOW = 10**15  # a spreadsheet keeps 15 digits


def read_workbook(path: Path, columns: Columns, split: Split) -> Iterable[Row]:
    try:
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        offered = [one.name for one in book.sheets_metadata if split.name or one.visible == SheetVisibleEnum.Visible]
        sheets = {name: sheet for name in offered if (sheet := book.get_sheet_by_name(name)).height}
        with_tasks = [name for name, sheet in sheets.items() if not split.name and _has_header(sheet, columns)]
        # If no sheet has the columns, read the longest, so that the error names what it lacks.
        longest = sorted(sheets, key=lambda name: sheets[name].height)[-1:]
        name = split.choose(with_tasks or (sheets if split.name or not columns.headers else longest), path)
        grid = sheets[name].to_python(skip_empty_area=False)
    except CalamineError as error:
        problem = f"{path} is no workbook that can be read ({first_line(error)})."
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

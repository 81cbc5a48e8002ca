"""Cleans up a spreadsheet's cells: error values, rows of totals, lists written as text, and localised numbers."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from claw.data.taskfiles.messages import is_conversation
from claw.data.taskfiles.rows import Row
from claw.data.taskfiles.values import parse_nested
from claw.errors import ClawError

log = logging.getLogger(__name__)

# Excel's error values in common languages, those of Sheets and LibreOffice, and the #### of a narrow column.
ERROR = re.compile(
    r"#[¡¿]?(DIV/0|DEEL/0|ДЕЛ/0|REF|RIF|BEZUG|VERW|ССЫЛКА|VAL(UE|EUR|ORE?)|WERT|WAARDE|ЗНАЧ|NUM|ZAHL|ЧИСЛО|NULL"
    r"|NAME|NAAM|NOM(E|BRE)?|ИМЯ|SPILL|CALC|FIELD|ERROR)[!?]|#(N/[ABD]|NV|Н/Д)|Err:\d{3}|#{7,}"  # noqa: RUF001
)
TOTAL = re.compile(
    r"((grand |sub-?)?total[se]?|totaal|total général|sum(me|ma)?|suma|somme|gesamt(summe|ergebnis)?|average"
    r"|итого|всего|合计|总计|合計|합계)\s*:?",
    re.IGNORECASE,
)
WORD = re.compile(r"[^\W\d_]{2}")
TEXT_FORMULA = re.compile(r'="([^"]*)"')  # stops Excel from dropping a code's leading zeros
SPACES = "\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}'\N{RIGHT SINGLE QUOTATION MARK}"
# A sign or a currency, the digits with their marks, and a unit.
AMOUNT = re.compile(rf"([-+\N{{MINUS SIGN}}$€£¥\s]{{0,3}})(\d(?:[\d.,{SPACES} ]*\d)?)(\s?(?:[%$€£¥]|[^\W\d]{{1,3}})?)")
WITH_POINT = re.compile(rf"(\d+|[1-9]\d{{0,2}}([,{SPACES}]\d{{3}})+)(\.\d+)?")
WITH_COMMA = re.compile(rf"(\d+|[1-9]\d{{0,2}}([.{SPACES} ]\d{{3}})+)(,\d+)?")
SPACED = re.compile(rf"[1-9]\d{{0,2}}([{SPACES}]\d{{3}})+([.,]\d+)?")
MARKED = re.compile(r"[^0-9]")
EITHER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # its mark may set thousands or decimals apart
PLAIN_COMMA = re.compile(r"\d+,\d+")
FULL_WIDTH = {ord(sign) + 0xFEE0: sign for sign in "0123456789.-+%"}
SERIAL_DAY = re.compile(r"4[0-8]\d{3}")  # 2009 to 2034
GAP = re.compile(r"nan|n/?a|null|-", re.IGNORECASE)
DEBIT = re.compile(r"\([$€£]?\d[\d.,]*\)|\d[\d.,]*-")

Amount = tuple[Row, re.Match[str]]  # a row, and the match of AMOUNT on one of its cells


def refuse_errors(rows: Sequence[Row], used: Sequence[str] | None) -> None:
    """Refuses spreadsheet error values. If `used` is None, it only warns, since any column may be unused."""
    for place, values in rows:
        names = values if used is None else used
        for name in names:
            cell = values[name]
            if isinstance(cell, str) and ERROR.fullmatch(cell):
                problem = f"{place} has the spreadsheet error {cell} for its {name}. Fix it, or remove the row."
                if used is None:
                    log.warning("%s", problem)
                    return
                raise ClawError(f"{problem} If that text is meant, give the tasks as JSON.")


def refuse_totals(rows: Sequence[Row]) -> None:
    """Refuses a last row that has only numbers and a label such as "Total", unless other rows have that label too."""
    if not rows:
        return
    place, values = rows[-1]
    filled = [name for name, cell in values.items() if cell != ""]
    worded = [name for name in filled if isinstance(values[name], str) and WORD.search(values[name])]
    if len(worded) != 1 or len(filled) == 1:
        return
    label = values[worded[0]]
    if TOTAL.fullmatch(label) and sum(row.values[worded[0]] == label for row in rows) == 1:
        raise ClawError(f"{place} looks like a row of totals ('{label}'). Remove it, or move it up if it is a task.")


def read_lists(rows: Sequence[Row], name: str) -> None:
    """Reads a list of quoted strings as a list of answers. Any other list may be an interval, so it stays text."""
    examples: dict[str, str] = {}  # the first cell of each reading
    for place, values in rows:
        cell = values[name]
        if not (isinstance(cell, str) and cell.startswith(("[", "="))):
            continue
        code = TEXT_FORMULA.fullmatch(cell)
        items = parse_nested(cell)
        if code:
            values[name] = code[1]
        elif isinstance(items, list) and not is_conversation(items):
            reading = "one answer, brackets and all"
            if items and all(isinstance(item, str) for item in items):
                reading = "a list, of which any one is right"
                values[name] = items
            if not any(isinstance(item, list) for item in items):  # a list of rows can only be one answer
                examples.setdefault(reading, f"{place}: {cell[:60]}")
    for reading, example in examples.items():
        log.warning("%s and similar cells are read as %s. If that is wrong, give the tasks as JSON.", example, reading)


def resolve_numbers(rows: Sequence[Row], name: str, delimiter: str) -> None:
    """Rewrites localised numbers in plain form. One cell cannot show whether 1.250 is 1250, but the file can."""
    _refuse_non_numbers(rows, name)
    if len(rows) > 2 and all(SERIAL_DAY.fullmatch(str(row.values[name])) for row in rows):
        problem = f"{rows[0].values[name]} and the other answers look like a spreadsheet's day numbers."
        log.warning("%s: %s If they are dates, format them as dates and save again.", rows[0].place, problem)
    marked = [row for row in rows if MARKED.search(str(row.values[name]))]
    amounts = list(_amounts(marked, [name]))
    if not amounts:
        return
    marks = _marks(amounts) or _marks(_amounts(rows, rows[0].values))
    doubtful = next((row for row, found in amounts if EITHER.fullmatch(found[2])), None)
    # In a comma-separated file, 1,2 is as likely a pair as a number.
    has_commas = set(marks) == {","} and (delimiter != "," or doubtful is None)
    if doubtful and not has_commas:
        _report_ambiguous(doubtful, name, marks, delimiter)
    for row, found in amounts:
        before, digits, after = found.groups()
        if SPACED.fullmatch(digits):
            digits = re.sub(f"[{SPACES}]", "", digits).replace(",", ".")
        elif has_commas and WITH_COMMA.fullmatch(digits) and not _may_be_pair(digits, delimiter):
            digits = re.sub(f"[.{SPACES} ]", "", digits).replace(",", ".")
        row.values[name] = before + digits + after


def _may_be_pair(digits: str, delimiter: str) -> bool:
    """Whether it may be two numbers: 1 250 in a comma-separated file, or 1,2 unless semicolons separate the cells."""
    if "," not in digits:
        return delimiter == "," and " " in digits
    return delimiter != ";" and bool(PLAIN_COMMA.fullmatch(digits)) and not EITHER.fullmatch(digits)


def _amounts(rows: Sequence[Row], names: Collection[str]) -> Iterator[Amount]:
    """The cells of these columns that are numbers written as text. A workbook's numeric cell is never ambiguous."""
    for row in rows:
        for name in names:
            cell = row.values[name]
            found = isinstance(cell, str) and AMOUNT.fullmatch(cell if cell.isascii() else cell.translate(FULL_WIDTH))
            if found:
                yield row, found


def _marks(amounts: Iterable[Amount]) -> dict[str, str]:
    """Returns the decimal marks that these amounts use unambiguously, each with the first cell that shows it."""
    marks: dict[str, str] = {}
    for row, found in amounts:
        fits_point = bool(WITH_POINT.fullmatch(found[2]))
        fits_comma = bool(WITH_COMMA.fullmatch(found[2]))
        if fits_point != fits_comma and re.search("[.,]", found[2]):
            marks.setdefault("." if fits_point else ",", f"{found[0]} ({row.place.rpartition(', ')[2]})")
    return marks


def _report_ambiguous(row: Row, name: str, marks: dict[str, str], delimiter: str) -> None:
    problem = f"{row.place}: the mark in {row.values[name]} may set thousands apart, or decimals"
    remedy = "Write numbers with a decimal point and no other mark, or give the tasks as a workbook or JSON."
    if "," in marks and (delimiter != "," or "." not in marks):
        raise ClawError(f"{problem}, since the file also has {' and '.join(marks.values())}. {remedy}")
    if "," in marks or (not marks and delimiter == ";"):
        log.warning("%s. It is read as in English. If that is wrong: %s", problem, remedy)


def _refuse_non_numbers(rows: Sequence[Row], name: str) -> None:
    """Refuses placeholders such as N/A, and accounting negatives such as (5), in a column that is otherwise numeric."""
    suspect = None
    has_numbers = False
    for place, values in rows:
        cell = str(values[name])
        if AMOUNT.fullmatch(cell):
            has_numbers = True
        elif GAP.fullmatch(cell) or DEBIT.fullmatch(cell):
            suspect = suspect or (place, cell)
        elif cell:
            return
    if suspect and has_numbers:
        place, cell = suspect
        is_gap = GAP.fullmatch(cell)
        remedy = "Fill it in, or remove the row" if is_gap else "If it is negative, write a minus before it"
        raise ClawError(f"{place} has '{cell}' among numbers. {remedy}. If that text is meant, give the tasks as JSON.")

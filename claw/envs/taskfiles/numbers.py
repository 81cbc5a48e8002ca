"""Numbers as a locale writes them. One cell cannot tell whether 1.250 is 1250, but its file can."""

import logging
import re
from collections.abc import Sequence

from claw.envs.taskfiles.rows import Row
from claw.errors import ClawError

log = logging.getLogger(__name__)

SPACES = "\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}'\N{RIGHT SINGLE QUOTATION MARK}"
# A sign or a currency, the digits with their marks, and a unit.
AMOUNT = re.compile(rf"([-+\N{{MINUS SIGN}}$€£¥\s]{{0,3}})(\d(?:[\d.,{SPACES} ]*\d)?)(\s?(?:[%$€£¥]|[^\W\d]{{1,3}})?)")
WITH_POINT = re.compile(rf"(\d+|[1-9]\d{{0,2}}([,{SPACES}]\d{{3}})+)(\.\d+)?")
WITH_COMMA = re.compile(rf"(\d+|[1-9]\d{{0,2}}([.{SPACES} ]\d{{3}})+)(,\d+)?")
SPACED = re.compile(rf"[1-9]\d{{0,2}}([{SPACES}]\d{{3}})+([.,]\d+)?")
MARKED = re.compile(r"[^0-9]")
EITHER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
PLAIN_COMMA = re.compile(r"\d+,\d+")
FULL_WIDTH = {ord(sign) + 0xFEE0: sign for sign in "0123456789.-+%"}
SERIAL_DAY = re.compile(r"4[0-8]\d{3}")  # 2009 to 2034
GAP = re.compile(r"nan|n/?a|null|-", re.IGNORECASE)
DEBIT = re.compile(r"\([$€£]?\d[\d.,]*\)|\d[\d.,]*-")


def resolve_numbers(rows: Sequence[Row], name: str, delimiter: str) -> None:
    """Rewrites the answers that a check would take for another number, or for none."""
    _refuse_strays(rows, name)
    if len(rows) > 2 and all(SERIAL_DAY.fullmatch(str(row.values[name])) for row in rows):
        problem = (
            f"{rows[0].place}: {rows[0].values[name]} and the other answers look like a spreadsheet's day numbers."
        )
        log.warning("%s If they are dates, format them as dates and save again.", problem)
    marked = [row for row in rows if MARKED.search(str(row.values[name]))]
    amounts = [(row, found) for row in marked if (found := AMOUNT.fullmatch(_text(row.values[name])))]
    if not amounts:
        return
    marks = _marks(marked, [name]) or _marks(rows, list(rows[0].values))
    doubtful = next((row for row, found in amounts if EITHER.fullmatch(found[2])), None)
    # Where commas part the cells, 1,2 is as likely a pair as a number.
    has_commas = set(marks) == {","} and (delimiter != "," or doubtful is None)
    if doubtful and not has_commas:
        _doubt(doubtful, name, marks, delimiter)
    for row, found in amounts:
        before, digits, after = found.groups()
        if SPACED.fullmatch(digits):
            digits = re.sub(f"[{SPACES}]", "", digits).replace(",", ".")
        elif has_commas and WITH_COMMA.fullmatch(digits) and not _is_plain(digits, delimiter):
            digits = re.sub(f"[.{SPACES} ]", "", digits).replace(",", ".")
        row.values[name] = before + digits + after


def _is_plain(digits: str, delimiter: str) -> bool:
    """2,5 needs no help. Nor does 1 250 where commas part the cells, since it may be two numbers."""
    is_pair = delimiter == "," and " " in digits and "," not in digits
    return is_pair or bool(PLAIN_COMMA.fullmatch(digits) and not EITHER.fullmatch(digits))


def _marks(rows: Sequence[Row], names: Sequence[str]) -> dict[str, str]:
    """The decimal marks that these columns show beyond doubt, each with its first cell."""
    marks: dict[str, str] = {}
    for row in rows:
        for name in names:
            if (found := AMOUNT.fullmatch(cell := _text(row.values[name]))) and re.search("[.,]", found[2]):
                point, comma = bool(WITH_POINT.fullmatch(found[2])), bool(WITH_COMMA.fullmatch(found[2]))
                if point != comma:
                    marks.setdefault("." if point else ",", f"{cell} ({row.place.rpartition(', ')[2]})")
    return marks


def _doubt(row: Row, name: str, marks: dict[str, str], delimiter: str) -> None:
    problem = f"{row.place}: the mark in {row.values[name]} may set thousands apart, or decimals"
    remedy = "Write numbers with a decimal point and no other mark, or give the tasks as a workbook or JSON."
    if "," in marks and (delimiter != "," or "." not in marks):
        raise ClawError(f"{problem}, since the file also has {' and '.join(marks.values())}. {remedy}")
    if "," in marks or (not marks and delimiter == ";"):
        log.warning("%s. It is read as in English. If that is wrong: %s", problem, remedy)


def _refuse_strays(rows: Sequence[Row], name: str) -> None:
    """In a column of numbers, these are gaps and accountants' negatives. Among words they may be meant."""
    stray, has_numbers = None, False
    for place, values in rows:
        if AMOUNT.fullmatch(cell := str(values[name])):
            has_numbers = True
        elif GAP.fullmatch(cell) or DEBIT.fullmatch(cell):
            stray = stray or (place, cell)
        elif cell:
            return
    if stray and has_numbers:
        place, cell = stray
        remedy = (
            "Fill it in, or remove the row" if GAP.fullmatch(cell) else "If it is negative, write a minus before it"
        )
        raise ClawError(f"{place} has '{cell}' among numbers. {remedy}. If that text is meant, give the tasks as JSON.")


def _text(cell: object) -> str:
    """A workbook's numbers are no text, and are beyond doubt."""
    text = cell if isinstance(cell, str) else ""
    return text if text.isascii() else text.translate(FULL_WIDTH)

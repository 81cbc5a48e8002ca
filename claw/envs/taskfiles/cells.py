"""What a spreadsheet or pandas leaves in a table, and is not the text that it seems to be."""

import logging
import re
from collections.abc import Sequence

from claw.envs.taskfiles.messages import is_conversation
from claw.envs.taskfiles.rows import Row
from claw.envs.taskfiles.values import nested
from claw.errors import ClawError

log = logging.getLogger(__name__)

# Excel's in the commoner languages, those of Sheets and LibreOffice, and a column that was too narrow.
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
TEXT_FORMULA = re.compile(r'="([^"]*)"')  # keeps a code's zeros from Excel


def refuse_errors(rows: Sequence[Row], used: Sequence[str] | None) -> None:
    """With `used` None it only warns, since nobody knows which columns the program reads."""
    for place, values in rows:
        for name in values if used is None else used:
            if isinstance(cell := values[name], str) and ERROR.fullmatch(cell):
                problem = f"{place} has the spreadsheet error {cell} for its {name}. Mend it, or remove the row."
                if used is None:
                    return log.warning("%s", problem)
                raise ClawError(f"{problem} If that text is meant, give the tasks as JSON.")
    return None


def refuse_totals(rows: Sequence[Row]) -> None:
    """A last row with such a label and else only numbers. A label that other rows have too is data."""
    for place, values in rows[-1:]:
        words = {name: cell for name, cell in values.items() if isinstance(cell, str) and WORD.search(cell)}
        if len(words) == 1 and any(str(cell) for name, cell in values.items() if name not in words):
            ((name, label),) = words.items()
            if TOTAL.fullmatch(label) and sum(row.values[name] == label for row in rows) == 1:
                raise ClawError(
                    f"{place} looks like a row of totals ('{label}'). Remove it, or move it up if it is a task."
                )


def read_lists(rows: Sequence[Row], name: str) -> None:
    """A list of quoted texts is a list of answers. Any other may be an interval or a sequence, and stays text."""
    first: dict[bool, tuple[str, str]] = {}
    for place, values in rows:
        if not isinstance(cell := values[name], str):
            continue
        if code := TEXT_FORMULA.fullmatch(cell):
            values[name] = code[1]
        elif cell.startswith("[") and isinstance(found := nested(cell), list) and not is_conversation(found):
            is_texts = all(isinstance(one, str) for one in found) and bool(found)
            values[name] = found if is_texts else cell
            first.setdefault(is_texts, (place, cell[:60]))
    for is_texts, (place, cell) in first.items():
        reading = "a list, of which any one is right" if is_texts else "one answer, brackets and all"
        log.warning(
            "%s: %s and its like are read as %s. If that is wrong, give the tasks as JSON.", place, cell, reading
        )

"""Holds a query's rows against a reference's rows, or against an answer in words."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from claw.envs.qa.checks import as_number, automatic, final_answer
from claw.envs.sql.database import Rows

DIGITS = 9  # sums in another order differ beyond these
SEPARATORS = re.compile(r"[,;|\n]")


def same_rows(found: Rows, wanted: Rows, ordered: bool) -> bool:
    these, those = ([tuple(map(_rounded, row)) for row in rows] for rows in (found, wanted))
    return these == those if ordered else Counter(these) == Counter(those)


def rows_give(rows: Rows, answer: Any) -> bool:
    """An answer is one value, a list of values or of rows, or values with commas between them. Order is free."""
    if isinstance(answer, str) and answer.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            answer = json.loads(answer)
    if isinstance(answer, list) and all(isinstance(row, list) for row in answer):
        return Counter(tuple(map(_plain, row)) for row in rows) == Counter(tuple(map(_plain, row)) for row in answer)
    cells = [cell for row in rows for cell in row]
    if isinstance(answer, list):
        return _bag(cells) == _bag(answer)
    if len(cells) == 1:
        return _plain(cells[0]) == _plain(answer) or _rounds_to(cells[0], str(answer))
    return bool(cells) and _bag(_pieces(",".join(map(str, cells)))) == _bag(_pieces(str(answer)))


def words_give(reply: str, rows: Rows) -> bool:
    """For a reply that states the result."""
    if len(rows) == 1 and len(rows[0]) == 1 and automatic(reply, str(_rounded(rows[0][0]))):
        return True
    return rows_give(rows, final_answer(reply, "\n".join("row" for _ in rows)).rstrip("."))


def _rounded(cell: Any) -> Any:
    return float(f"{cell:.{DIGITS}g}") if isinstance(cell, float) and not cell.is_integer() else cell


def _rounds_to(cell: Any, answer: str) -> bool:
    """People write an average as 33.33."""
    number = as_number(answer)
    places = -int(number.as_tuple().exponent) if number is not None else 0
    return isinstance(cell, float) and places > 0 and abs(cell - float(number or 0)) <= 0.5 * 10**-places


def _plain(cell: Any) -> Any:
    text = " ".join(str(_rounded(cell)).casefold().split())
    is_code = re.match(r"0\d", text)  # such as a postcode
    return text if is_code or (number := as_number(text)) is None else number


def _pieces(text: str) -> list[str]:
    return [piece for piece in SEPARATORS.split(text) if piece.strip()]


def _bag(cells: Iterable[Any]) -> Counter[Any]:
    return Counter(map(_plain, cells))

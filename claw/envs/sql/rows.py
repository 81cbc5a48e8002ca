"""Holds a query's rows against a reference's rows, or against an answer in words."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from claw.envs.qa.checks import automatic, final_answer
from claw.envs.qa.quantities import as_quantity
from claw.envs.sql.database import Rows

DIGITS = 9  # sums in another order differ beyond these
MOST_PAIRED = 50  # values that are tried against each other. Any more must be written alike
NO_ROWS = ("none", "nothing", "nobody", "no rows")
SEPARATORS, DECIMALS = re.compile(r"[,;|\n]"), re.compile(r"\.(\d+)")


def same_rows(found: Rows, wanted: Rows, ordered: bool) -> bool:
    if len(found) != len(wanted):
        return False
    these, those = ([tuple(map(_rounded, row)) for row in rows] for rows in (found, wanted))
    return these == those if ordered else Counter(these) == Counter(those)


def rows_give(rows: Rows, answer: Any, ordered: bool = False) -> bool:
    """An answer is one value, a list of values or of rows, or values with commas between them."""
    if isinstance(answer, str) and answer.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            answer = json.loads(answer)
    if isinstance(answer, list) and all(isinstance(row, list) for row in answer):
        return _pair_off(rows, answer, lambda row, said: _pair_off(row, said, _gives, True), ordered)
    cells = [cell for row in rows for cell in row]
    if isinstance(answer, list):
        return _pair_off(cells, answer, _gives, ordered)
    if not cells:
        return _plain(answer) in NO_ROWS
    if len(cells) == 1 or as_quantity(str(answer)):
        return _pair_off(cells, [answer], _gives, ordered)
    pieces = _pieces(str(answer))  # a value may hold a comma itself, so the cells are cut in the same way
    return len(cells) <= len(pieces) and _pair_off(_pieces(",".join(map(str, cells))), pieces, _gives, ordered)


def words_give(reply: str, rows: Rows, ordered: bool) -> bool:
    """For a reply that states the result."""
    if len(rows) == 1 and len(rows[0]) == 1 and automatic(reply, str(_rounded(rows[0][0]))):
        return True
    return rows_give(rows, final_answer(reply, "\n".join("row" for _ in rows)).rstrip("."), ordered)


def _pair_off(found: Sequence[Any], said: Sequence[Any], fits: Callable[[Any, Any], bool], ordered: bool) -> bool:
    if len(found) != len(said):
        return False
    if ordered:
        return all(map(fits, found, said))
    if len(found) > MOST_PAIRED:
        return all(map(fits, sorted(found, key=_plain), sorted(said, key=_plain)))
    left = list(said)
    for one in found:
        if (place := next((place for place, other in enumerate(left) if fits(one, other)), None)) is None:
            return False
        del left[place]
    return True


def _gives(cell: Any, said: Any) -> bool:
    """People write an average as 33.33, and a price as $5. Digits with a zero in front are a code."""
    found, wanted = _plain(cell), _plain(said)
    if found == wanted or any(re.match(r"0\d", text) for text in (found, wanted)):
        return found == wanted
    if not ((given := as_quantity(found)) and (meant := as_quantity(wanted))):
        return False
    decimals = DECIMALS.search(wanted) if not given.unit else None
    return given.matches(meant) or bool(decimals and abs(given.value - meant.value) * 2 * 10 ** len(decimals[1]) <= 1)


def _rounded(cell: Any) -> Any:
    return float(f"{cell:.{DIGITS}g}") if isinstance(cell, float) and not cell.is_integer() else cell


def _plain(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_plain, value))
    return " ".join(str(_rounded(value)).casefold().split())


def _pieces(text: str) -> list[str]:
    return [piece for piece in SEPARATORS.split(text) if piece.strip()]

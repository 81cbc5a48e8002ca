"""Compares a query's rows, or a reply in words, with a question's reference query or reference answer."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from claw.envs.qa.checks import automatic, final_answer
from claw.envs.qa.quantities import as_quantity
from claw.envs.sql.database import Database, QueryError, Rows
from claw.envs.sql.queries import is_ordered, is_query
from claw.errors import ClawError

QUERY_COLUMNS = ("query", "sql")
MAX_ROWS = 100_000
DIGITS = 9  # significant digits. Sums taken in another order differ beyond these
MAX_PAIRED = 50  # up to this many values are matched pairwise; longer lists are sorted and compared in order
NO_ROWS = ("none", "nothing", "nobody", "no rows")
SEPARATORS, DECIMALS = re.compile(r"[,;|\n]"), re.compile(r"\.(\d+)")


@dataclass(frozen=True)
class Reference:
    """A question's reference: either a query or an answer."""

    query: str | None = None
    answer: Any = None

    @property
    def text(self) -> str:
        value = self.query or self.answer
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    def rows(self, database: Database) -> Rows:
        """Returns the expected rows. Raises if the reference query fails, because no reply can then be scored."""
        if self.query is None:
            values = self.answer if isinstance(self.answer, list) else [self.answer]
            return [tuple(value) if isinstance(value, list) else (value,) for value in values]
        try:
            rows = database.run(self.query, MAX_ROWS + 1)
        except QueryError as error:
            raise ClawError(f"The reference query fails: {error}. Fix it, or raise env.query_timeout_s.") from error
        if len(rows) > MAX_ROWS:
            raise ClawError(f"The reference query gives over {MAX_ROWS} rows. Remove its question.")
        return rows

    def matches_rows(self, found: Rows, wanted: Rows) -> bool:
        if not self.query:
            return rows_match_answer(found, self.answer)
        if len(found) != len(wanted):
            return False
        these, those = ([tuple(map(_rounded, row)) for row in rows] for rows in (found, wanted))
        return these == those if is_ordered(self.query) else Counter(these) == Counter(those)

    def matches_reply(self, reply: str, wanted: Rows) -> bool:
        """Compares a reply that states the result in words with the expected rows."""
        if len(wanted) == 1 and len(wanted[0]) == 1 and automatic(reply, str(_rounded(wanted[0][0]))):
            return True
        answer = final_answer(reply, "\n".join("row" for _ in wanted)).rstrip(".")
        return rows_match_answer(wanted, answer, is_ordered(self.query or ""))


def reference_of(row: dict[str, Any], columns: Sequence[str]) -> Reference | None:
    """Reads the reference from the first of the columns that is filled in."""
    for name in columns:
        if (value := row[name]) is not None:
            holds_query = isinstance(value, str) and (name.casefold() in QUERY_COLUMNS or is_query(value))
            return Reference(query=value) if holds_query else Reference(answer=value)
    return None


def rows_match_answer(rows: Rows, answer: Any, ordered: bool = False) -> bool:
    """Compares rows with an answer, which is one value, a list of values or of rows, or comma-separated values."""
    if isinstance(answer, str) and answer.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            answer = json.loads(answer)
    if isinstance(answer, list) and all(isinstance(row, list) for row in answer):
        return _match_all(rows, answer, lambda row, expected: _match_all(row, expected, _cell_matches, True), ordered)
    cells = [cell for row in rows for cell in row]
    if isinstance(answer, list):
        return _match_all(cells, answer, _cell_matches, ordered)
    if not cells:
        return _plain(answer) in NO_ROWS
    if len(cells) == 1 or as_quantity(str(answer)):
        return _match_all(cells, [answer], _cell_matches, ordered)
    pieces = _pieces(str(answer))  # a value may hold a comma itself, so the cells are cut in the same way
    return len(cells) <= len(pieces) and _match_all(_pieces(",".join(map(str, cells))), pieces, _cell_matches, ordered)


def _match_all(found: Sequence[Any], expected: Sequence[Any], fits: Callable[[Any, Any], bool], ordered: bool) -> bool:
    if len(found) != len(expected):
        return False
    if ordered:
        return all(map(fits, found, expected))
    if len(found) > MAX_PAIRED:
        return all(map(fits, sorted(found, key=_plain), sorted(expected, key=_plain)))
    left = list(expected)
    for one in found:
        if (place := next((place for place, other in enumerate(left) if fits(one, other)), None)) is None:
            return False
        del left[place]
    return True


def _cell_matches(cell: Any, expected: Any) -> bool:
    """Accepts a rounded average (33.33) or a price ($5). Digits with a leading zero are a code, and must be equal."""
    found, wanted = _plain(cell), _plain(expected)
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

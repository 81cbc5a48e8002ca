"""What a question's reply is held against: a reference query, or a reference answer."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from claw.envs.sql.database import Database, QueryError, Rows
from claw.envs.sql.queries import is_ordered, is_query
from claw.envs.sql.rows import rows_give, same_rows, words_give
from claw.errors import ClawError

QUERY_COLUMNS = ("query", "sql")
MAX_ROWS = 100_000


@dataclass(frozen=True)
class Reference:
    """It has a query or an answer."""

    query: str | None = None
    answer: Any = None

    @property
    def text(self) -> str:
        return self.query or (
            self.answer if isinstance(self.answer, str) else json.dumps(self.answer, ensure_ascii=False)
        )

    def rows(self, database: Database) -> Rows:
        """Raises where the query fails, since no reply can then be scored."""
        if self.query is None:
            values = self.answer if isinstance(self.answer, list) else [self.answer]
            return [tuple(value) if isinstance(value, list) else (value,) for value in values]
        try:
            rows = database.run(self.query, MAX_ROWS + 1)
        except QueryError as error:
            raise ClawError(f"The reference query fails: {error}. Mend it, or raise env.query_timeout_s.") from error
        if len(rows) > MAX_ROWS:
            raise ClawError(f"The reference query gives over {MAX_ROWS} rows. Remove its question.")
        return rows

    def is_met_by(self, found: Rows, wanted: Rows) -> bool:
        return same_rows(found, wanted, is_ordered(self.query)) if self.query else rows_give(found, self.answer)

    def is_stated_in(self, reply: str, wanted: Rows) -> bool:
        return words_give(reply, wanted, is_ordered(self.query or ""))


def reference_of(row: dict[str, Any], columns: Sequence[str]) -> Reference | None:
    """From the first of the columns that is filled in."""
    for name in columns:
        if (value := row[name]) is not None:
            holds_query = isinstance(value, str) and (name.casefold() in QUERY_COLUMNS or is_query(value))
            return Reference(query=value) if holds_query else Reference(answer=value)
    return None

"""What a question's reply is held against: a reference query, or a reference answer."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from claw.envs.sql.database import Database, QueryError, Rows
from claw.envs.sql.queries import is_ordered, is_query
from claw.envs.sql.rows import rows_give, same_rows, words_give
from claw.errors import ClawError
from claw.taskfiles import Row, read_tasks

QUERY_COLUMNS = ("query", "sql")
MAX_ROWS = 100_000


@dataclass(frozen=True)
class Reference:
    """It has a query or an answer."""

    query: str | None = None
    answer: Any = None

    @property
    def text(self) -> str:
        return self.query or (self.answer if isinstance(self.answer, str) else json.dumps(self.answer))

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
        return words_give(reply, wanted)


def reference_of(task: dict[str, Any], answer: str) -> Reference:
    """A column that the user names comes first. Else a query does."""
    given = {name.casefold(): value for name, value in task.items() if value not in (None, "")}
    for name in (*QUERY_COLUMNS, answer) if answer == "answer" else (answer.casefold(),):
        if (value := given.get(name)) is not None:
            holds_query = isinstance(value, str) and (name in QUERY_COLUMNS or is_query(value))
            return Reference(query=value) if holds_query else Reference(answer=value)
    raise ClawError("There is no reference. Fill in a column named query or answer, or name yours with env.answer.")


@lru_cache(maxsize=4)
def read_questions(file: str, question: str, answer: str, encoding: str | None, database: Database) -> Sequence[Row]:
    rows = read_tasks(file, (question,), encoding)
    database.compile((row.place, query) for row in rows if (query := _reference_in(row, answer).query))
    return rows


def _reference_in(row: Row, answer: str) -> Reference:
    try:
        return reference_of(row.values, answer)
    except ClawError as error:
        raise ClawError(f"{row.place}: {error}") from error

"""Read-only access to a SQLite database, with a time limit on every query."""

import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from claw.errors import ClawError
from claw.services.workers import Workers

READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
# Virtual tables, such as json_each and full-text search, ask for these when they are opened.
OPENING_TABLES = {(sqlite3.SQLITE_UPDATE, "sqlite_master"), (sqlite3.SQLITE_PRAGMA, "data_version")}
MAX_SQLITE_BYTES, MAX_RESULT_CHARS = 2**29, 2**24

Rows = list[tuple[Any, ...]]

_workers = Workers(__name__)


class QueryError(Exception):
    """A query failed or took too long."""


@dataclass(frozen=True)
class Database:
    """A read-only database. It holds no open connection, so it can be sent to a worker process."""

    connect: Callable[[Any], sqlite3.Connection]
    source: Any  # the argument of `connect`
    timeout_s: float

    def run(self, query: str, max_rows: int) -> Rows:
        """Runs the query in a worker, because SQLite cannot be interrupted inside a function such as printf or LIKE."""
        try:
            return _workers.call(self.timeout_s, _fetch, self, query, max_rows)
        except TimeoutError as error:
            raise QueryError(f"interrupted: {error}") from error

    def compile(self, query: str) -> None:
        """Finds a query's mistakes without running it."""
        try:
            with self.reading() as connection:
                connection.execute(f"EXPLAIN {query}")
        except (sqlite3.Error, ValueError) as error:
            raise QueryError(str(error)) from error

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with closing(self.connect(self.source)) as connection:
            connection.set_authorizer(_authorize)
            yield connection


def _authorize(action: int, subject: str | None, *_: object) -> int:
    return sqlite3.SQLITE_OK if action in READING or (action, subject) in OPENING_TABLES else sqlite3.SQLITE_DENY


def _fetch(database: Database, query: str, max_rows: int) -> Rows:
    with closing(sqlite3.connect(":memory:")) as any_connection:  # the limit holds for the whole process
        any_connection.execute(f"PRAGMA hard_heap_limit = {MAX_SQLITE_BYTES}")
    rows, size = [], 0
    try:
        with database.reading() as connection:
            for row in islice(connection.execute(query), max_rows):
                if (size := size + sum(len(cell) for cell in row if isinstance(cell, str | bytes))) > MAX_RESULT_CHARS:
                    raise QueryError("the result is too large")
                rows.append(row)
    except (sqlite3.Error, ValueError, MemoryError) as error:
        raise QueryError(str(error) or "out of memory") from error
    return rows


def connect_file(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)
    connection.text_factory = lambda data: data.decode(errors="replace")
    return connection


@lru_cache(maxsize=4)
def schema_of(path: Path) -> str:
    """Describes each table and view on one line, with its columns, their types and their foreign keys."""
    if not path.is_file():
        raise ClawError(f"There is no file {path}. Set env.database to a SQLite file.")
    listing = r"SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite\_%' ESCAPE '\'"
    try:
        with closing(connect_file(path)) as connection:
            lines = [_describe(connection, table) for (table,) in connection.execute(listing)]
    except sqlite3.Error as error:
        raise ClawError(f"SQLite cannot read {path}: {error}. Set env.database to a SQLite file.") from error
    if not lines:
        raise ClawError(f"{path} has no tables. Set env.database to a SQLite file that holds the data.")
    return "\n".join(lines)


def _describe(connection: sqlite3.Connection, table: str) -> str:
    keys = connection.execute('SELECT "from", "table", "to" FROM pragma_foreign_key_list(?)', [table])
    refers = {own: f"REFERENCES {_quoted(other)}" + (f"({_quoted(to)})" if to else "") for own, other, to in keys}
    columns = connection.execute("SELECT name, type FROM pragma_table_xinfo(?) WHERE hidden != 1", [table])
    described = (" ".join(filter(None, [_quoted(name), kind, refers.get(name)])) for name, kind in columns)
    return f"{_quoted(table)}({', '.join(described)})"


def _quoted(name: str) -> str:
    return name if re.fullmatch(r"[^\W\d]\w*", name) else '"{}"'.format(name.replace('"', '""'))

"""chat.db: a versioned SQLite file that only its owner can read, and that threads use one at a time."""

import json
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from claw.errors import ClawError, writing

FORMAT_VERSION = 5  # schema/N.sql leads from the format before to N
LISTED = "(SELECT value FROM json_each(?))"
Row = sqlite3.Row


class Database:
    def __init__(self, path: Path) -> None:
        path.touch(0o600)  # SQLite gives its side files the same mode
        self._path, self.lock = path, threading.RLock()
        self._connection = sqlite3.connect(path, check_same_thread=False, isolation_level=None)
        self._connection.row_factory = Row
        try:
            found = self.value("PRAGMA user_version")
            if found > FORMAT_VERSION:
                raise ClawError(f"{path} has format {found}, from a newer claw. Upgrade claw.")
            self._connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA secure_delete=ON;")
            for version in range(found + 1, FORMAT_VERSION + 1):
                changes = (Path(__file__).with_name("schema") / f"{version}.sql").read_text(encoding="utf-8")
                self._connection.executescript(f"BEGIN; {changes} PRAGMA user_version={version}; COMMIT;")
        except sqlite3.DatabaseError as error:
            raise ClawError(f"Cannot open {path}: {error}. Restore it, or choose another run_dir.") from error

    def query(self, sql: str, *values: Any) -> list[Row]:
        """Lists and dicts are passed as JSON."""
        bound = [json.dumps(value) if isinstance(value, list | dict) else value for value in values]
        with self.lock, writing(self._path):
            return self._connection.execute(sql, bound).fetchall()

    def column(self, sql: str, *values: Any) -> list[Any]:
        return [row[0] for row in self.query(sql, *values)]

    def value(self, sql: str, *values: Any) -> Any:
        return next(iter(self.column(sql, *values)), None)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Inside another, it is a part of that one."""
        with self.lock:
            if self._connection.in_transaction:
                yield
                return
            with writing(self._path), self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                yield

    def erase_traces(self) -> None:
        """Until then, deleted text stays in the write-ahead log, and in pages that SQLite has rearranged."""
        self.query("VACUUM")
        self.query("PRAGMA wal_checkpoint(TRUNCATE)")

    def note(self, name: str, default: Any) -> Any:
        stored = self.value("SELECT value FROM notes WHERE name = ?", name)
        return json.loads(stored) if stored else default

    def set_note(self, name: str, value: Any) -> None:
        self.query("INSERT OR REPLACE INTO notes VALUES (?, ?)", name, json.dumps(value))

    def close(self) -> None:
        with self.lock:
            self._connection.close()

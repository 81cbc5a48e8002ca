"""Counts the tokens that a paid service works on. The count outlives resumes and rollbacks, as the bill does."""

import json
import threading
from collections import Counter
from pathlib import Path

from claw.errors import ClawError
from claw.records import Metrics
from claw.results.files import write_text

FILE = "tokens.json"


class Spending:
    """It stays empty on your own hardware."""

    def __init__(self, limit: int | None = None) -> None:
        self._limit, self._counts, self._lock = limit, Counter[str](), threading.Lock()
        self._file: Path | None = None

    def continue_in(self, folder: Path) -> None:
        self._file = folder / FILE
        if self._file.exists():
            self.add(**json.loads(self._file.read_text()))
        if self.used_up():
            raise ClawError(self.advice())

    def add(self, **tokens: int) -> None:
        with self._lock:
            self._counts.update(tokens)

    def used_up(self) -> bool:
        with self._lock:
            return self._limit is not None and self._counts.total() >= self._limit

    def advice(self) -> str:
        used = f"The run has used {self._counts.total():,} tokens, and hardware.max_tokens is {self._limit:,}."
        return f"{used} To go on, raise it."

    def record(self) -> Metrics:
        """Stores the totals, and returns them."""
        with self._lock:
            counts = dict(self._counts)
        if counts and self._file:
            write_text(self._file, json.dumps(counts))
        return {f"tokens/{kind}": count for kind, count in counts.items()}

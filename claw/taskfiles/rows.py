"""A task file's rows, and the seeds that choose them."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Row(NamedTuple):
    """One task, and where its file has it."""

    place: str  # such as "tasks.csv, line 3"
    values: dict[str, Any]


def seeds_of_test_rows(test_rows: Sequence[Row]) -> range:
    """Training never draws a negative seed."""
    return range(-len(test_rows), 0)


def row_for(seed: int, rows: Sequence[Row], test_rows: Sequence[Row]) -> Row:
    return test_rows[seed] if seed in seeds_of_test_rows(test_rows) else rows[seed % len(rows)]

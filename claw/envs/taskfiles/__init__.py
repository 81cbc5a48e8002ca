"""Reads a file of tasks, as people really save them. What cannot be read is refused with its line and the cause."""

from claw.envs.taskfiles.reading import read_tasks
from claw.envs.taskfiles.rows import Row, row_for, seeds_of_test_rows

__all__ = ["Row", "read_tasks", "row_for", "seeds_of_test_rows"]

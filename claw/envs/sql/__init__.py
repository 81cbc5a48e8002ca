"""Questions about a SQLite database: the user's own, or a small shop's."""

from claw.envs.sql.env import Sql

__all__ = ["Sql"]

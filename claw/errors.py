"""The one error that users see without a traceback."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class ClawError(Exception):
    """Something that the user can fix. The message names the cause and the remedy."""


def first_line(error: BaseException | str) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """torch, safetensors and SQLite each have an error of their own for a full disk."""
    try:
        yield
    except (ClawError, OSError):
        raise
    except Exception as error:
        if not re.search(r"No space left|File too large|quota|write failed|unexpected pos|iostream|disk", str(error)):
            raise
        remedy = "If the disk is full, make room. The same command then resumes from the last checkpoint."
        raise ClawError(f"Cannot write {path} ({first_line(error)[:200]}). {remedy}") from error

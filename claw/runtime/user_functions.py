"""Finds a user's function by its name, for tools and rewards alike. That is done in a worker, since it runs code."""

from collections.abc import Callable
from typing import Any

from claw.config.checks import locate
from claw.errors import ClawError, first_line
from claw.runtime.workers import Result, Workers

IMPORT_S = 600.0  # the time limit of an import, which does not count towards that of a call
REMEDY = "Name a function as module.NAME or FILE.py:NAME."


def load_function(name: str) -> Any:
    try:
        function = locate(name)
    except ClawError:
        raise
    except (Exception, SystemExit) as error:
        raise ClawError(f"Cannot load '{name}' ({type(error).__name__}: {first_line(error)}).") from None
    if not callable(function):
        raise ClawError(f"'{name}' is not a function. {REMEDY}")
    return function


def describe_in(workers: Workers, describe: Callable[[str], Result], name: str) -> Result:
    """Has a worker load the function and describe it."""
    try:
        return workers.call(IMPORT_S, describe, name)
    except TimeoutError as error:
        raise ClawError(f"Cannot load '{name}': {error}. Try importing it in Python by itself.") from None

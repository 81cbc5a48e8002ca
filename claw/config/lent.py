"""Classes and functions that a calling program lends to a run. No import can find them, so they stay in its process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

LENT: dict[str, Any] = {}  # by the name that the config has for each


@contextmanager
def lend(thing: Any) -> Iterator[str]:
    """Yields its name, which is its dotted path if it has one. The same script gives the same names, so it resumes."""
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    name = f"{named.__module__}.{named.__qualname__}".replace("<", "").replace(">", "")
    while name in LENT:  # as with two lambdas
        name += "_"
    LENT[name] = thing
    try:
        yield name
    finally:
        del LENT[name]

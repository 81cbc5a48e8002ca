"""Finds a column by its name, however the file spells it."""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from claw.envs.taskfiles.values import nested
from claw.errors import ClawError

ABSENT: Any = object()
IDS = ("id", "task_id")


class Columns(NamedTuple):
    """What a caller will take from a table. With none, it takes whole rows."""

    headers: Sequence[Sequence[str]] = ()  # the header has all the names of one of these, the likeliest first
    shown: Sequence[str] = ()  # to the model
    references: Sequence[str] = ()

    def are_in(self, names: Collection[str]) -> bool:
        return any(all(has(names, column) for column in header) for header in self.headers)


def plain_name(name: str) -> str:
    return " ".join(name.replace("_", " ").replace("-", " ").casefold().split())


def spelling(names: Iterable[str], column: str) -> str | None:
    return column if column in names else _spelling(tuple(names), column)


@lru_cache(maxsize=256)
def _spelling(names: tuple[str, ...], column: str) -> str | None:
    return next((name for name in names if plain_name(name) == plain_name(column)), None)


def has(names: Collection[str], column: str) -> bool:
    return spelling(names, column) is not None or spelling(names, column.partition(".")[0]) is not None


def find(values: Any, column: str) -> Any:
    """Gives ABSENT if there is none. A dotted name reaches into objects and lists, unless a column has that name."""
    if isinstance(values, str):
        values = nested(values)
    if isinstance(values, list):
        values = {str(number): value for number, value in enumerate(values)}
    if not isinstance(values, dict):
        return ABSENT
    if (name := spelling(values, column)) is not None:
        return values[name]
    outer, dot, inner = column.partition(".")
    return find(find(values, outer), inner) if dot else ABSENT


def lacking(place: str, column: str, found: Iterable[str] | dict[str, Any]) -> ClawError:
    return ClawError(
        f"{place} has no '{column}', only {listed(found)}. "
        "Rename one, or name it with env.question, env.answer or env.prompt."
    )


def unfilled(place: str, column: str) -> ClawError:
    return ClawError(f"{place} has no {column}. Fill it in, or remove the row.")


def listed(found: Iterable[str] | dict[str, Any]) -> str:
    """The names of columns, for a message. An object's are dotted."""
    names = []
    for name in found:
        inner = found[name] if isinstance(found, dict) else None
        names += [f"{name}.{key}" for key in inner] if inner and isinstance(inner, dict) else [name]
    return ", ".join(repr(name[:40]) for name in names[:12])

"""Dataclass fields that carry a setting's bounds, and say whether a resume may change it."""

from dataclasses import field
from typing import Any


def number(default: Any, **bounds: float) -> Any:
    """A field that must be `at_least`, `above`, `at_most` or `below` something."""
    given: dict[str, Any] = {"default_factory" if callable(default) else "default": default}
    return field(**given, metadata=bounds)


def adjustable(default: Any, **bounds: float) -> Any:
    """A field that a resume may change. It sets how long or how fast a run goes, and not what it learns."""
    return number(default, adjustable=True, **bounds)


def location(default: Any, **bounds: float) -> Any:
    """An adjustable field that only names or places a run, so that reports ignore it too."""
    return adjustable(default, location=True, **bounds)

"""A server makes hundreds of environments at the same moment. One thread reads their file, and the rest wait."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")

MOST_KEPT = 8

_kept: dict[Hashable, Future[Any]] = {}
_lock = threading.Lock()


def once(file: str, settings: Hashable, read: Callable[[], Result]) -> Result:
    """Calls `read` only if the file has changed, or the settings are new."""
    path = Path(file).expanduser().absolute()
    key = path, path.exists() and (path.stat().st_mtime_ns, path.stat().st_size), settings
    mine: Future[Result] = Future()
    with _lock:
        _kept[key] = reading = _kept.pop(key, mine)
        if len(_kept) > MOST_KEPT:
            del _kept[next(iter(_kept))]
    if reading is mine:
        try:
            mine.set_result(read())
        except BaseException as error:
            with _lock:
                _kept.pop(key, None)  # those who waited share the error, and a later caller tries again
            mine.set_exception(error)
    return reading.result()


def clear() -> None:
    with _lock:
        _kept.clear()

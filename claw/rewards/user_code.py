"""Loads and calls the user's reward function. This runs in a worker, so only plain data goes in and comes out."""

import asyncio
import importlib.util
import inspect
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from claw.config.checks import locate
from claw.errors import ClawError, first_line
from claw.records import Failure

_here = threading.local()


class Description(NamedTuple):
    """What the function takes. Defaults are None and annotations are text, since its own types stay in the worker."""

    signature: inspect.Signature | None  # some built-in functions have none
    is_async: bool


@dataclass
class Call:
    """The arguments of one call. `loggers` are keywords that get a function(name, value)."""

    positional: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    loggers: Sequence[str] = ()


class Returned(NamedTuple):
    """What a call gave, and what it logged."""

    value: Any
    logged: dict[str, Any]


class Shown(NamedTuple):
    """Stands for a value that is no plain data."""

    text: str

    def __repr__(self) -> str:
        return self.text


def describe(name: str) -> Description:
    function = _load(name)
    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return Description(None, is_async)
    plain = [
        one.replace(default=one.empty if one.default is one.empty else None, annotation=str(one.annotation))
        for one in parameters
    ]
    return Description(inspect.Signature(plain), is_async)


def run(name: str, calls: Sequence[Call], seconds: float) -> list[Returned | Failure]:
    """Calls that give something to await are awaited together, for `seconds` at most."""
    logs: list[dict[str, Any]] = [{} for _ in calls]
    values = [_begin(name, call, log) for call, log in zip(calls, logs, strict=True)]
    if any(map(inspect.isawaitable, values)):
        if not hasattr(_here, "loop"):
            _here.loop = asyncio.new_event_loop()  # kept, since the user's clients are bound to it
        values = _here.loop.run_until_complete(_finish(name, values, seconds))
    return [
        value if isinstance(value, Failure) else Returned(_plain(value), _plain(log))
        for value, log in zip(values, logs, strict=True)
    ]


def too_slow(name: str, seconds: float) -> Failure:
    return Failure("reward_timeout", f"{name} did not return in {seconds:g} s. Mend it, or raise reward.timeout_s.")


def _begin(name: str, call: Call, log: dict[str, Any]) -> Any:
    try:
        return _load(name)(*call.positional, **call.keywords, **dict.fromkeys(call.loggers, partial(_note, log)))
    except (Exception, SystemExit) as error:  # it is the user's code, so what it raises costs only its episodes
        return _raised(name, error)


def _note(log: dict[str, Any], name: str = "", value: Any = None, *, column: str = "", values: Any = None) -> None:
    """TRL's log_metric(name, value) and log_extra(column, values)."""
    log[name or column] = values if value is None else value


async def _finish(name: str, values: list[Any], seconds: float) -> list[Any]:
    async def finish(value: Any) -> Any:
        try:
            async with asyncio.timeout(seconds) as clock:
                return await value if inspect.isawaitable(value) else value
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return too_slow(name, seconds) if clock.expired() else _raised(name, error)

    return await asyncio.gather(*map(finish, values))


def _raised(name: str, error: BaseException) -> Failure:
    return Failure("reward_error", f"{name} raised {type(error).__name__}: {error}")


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value  # numpy's and torch's
    if value is None or isinstance(value, str):
        return value and str(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(one) for one in value]
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)
    return Shown(repr(value)[:200])


@cache
def _load(name: str) -> Any:
    file, _, attribute = name.rpartition(":") if ":" in name else (name, "", "compute_score")  # verl's default
    try:
        function = getattr(_import_file(file), attribute) if file.endswith(".py") else locate(name)
    except ClawError:
        raise
    except (Exception, SystemExit) as error:
        raise ClawError(f"Cannot load '{name}' ({type(error).__name__}: {first_line(error)}).") from None
    if not callable(function):
        raise ClawError(f"'{name}' is no function. Set reward.function to module.NAME or FILE.py:NAME.")
    return function


@cache
def _import_file(file: str) -> Any:
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise ClawError(f"There is no file {path}. Set reward.function to module.NAME or FILE.py:NAME.")
    spec = importlib.util.spec_from_file_location(f"reward_file_{path.stem}", path)
    assert spec
    assert spec.loader
    sys.path.append(str(path.parent))  # for the modules beside it
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

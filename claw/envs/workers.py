"""Runs a function in a process that can be ended. A thread cannot be, and one reply could hold the whole server.

A call that finds every worker busy soon gets a new one, so a slow call costs only itself.
"""

import faulthandler
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")

PATIENCE_S = 0.1  # for an idle worker, before another is started
MOST_IDLE = os.cpu_count() or 1

_context: Any = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
_idle: SimpleQueue[Connection] = SimpleQueue()
_starting = threading.Lock()


def call_within(seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
    """Raises what the function raises, or TimeoutError. Importing the function's module is not on the clock."""
    worker = _take_worker(function.__module__)
    try:
        worker.send((seconds, function, arguments))
        error, result = worker.recv()
    except (EOFError, ConnectionError):
        worker.close()
        raise TimeoutError(f"it took longer than {seconds:g} s") from None
    if _idle.qsize() < MOST_IDLE:
        _idle.put(worker)
    else:
        worker.close()
    if error:
        raise error
    return result


def _take_worker(module: str) -> Connection:
    with _starting:  # one at a time, so that quick calls do not each start their own
        with suppress(Empty):
            return _idle.get(timeout=PATIENCE_S)
        _context.set_forkserver_preload([module])  # workers are then copies of a process that has imported it
        ours, theirs = _context.Pipe()
        with theirs:
            _context.Process(target=_serve, args=[theirs], daemon=True).start()
        return ours


def _serve(caller: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with open(os.devnull, "wb") as nowhere, suppress(EOFError, ConnectionError):
        while True:
            seconds, function, arguments = caller.recv()
            # This watchdog needs no GIL, and it ends the worker even if the caller has died.
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            try:
                outcome = None, function(*arguments)
            except Exception as error:
                outcome = error, None  # type: ignore[assignment]
            faulthandler.cancel_dump_traceback_later()
            caller.send(outcome)

"""Runs a function in a process that can be ended. A thread cannot be, and one reply could hold the whole server.

A call that finds every worker busy soon gets a new one, so a slow call costs only itself. Callers wait for workers, and
keep the clock. The fork server waits for requests on one socket, and ends all workers when that closes.
"""

import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from queue import Empty, LifoQueue
from typing import Any, TypeVar

import psutil

from claw.services.fork_server import work

Result = TypeVar("Result")

CAN_FORK = hasattr(os, "fork")  # on Windows, each worker starts afresh
POLL_S = 0.1
FAIR_SHARE = 0.1  # of its limit. A call that waits for a core is not late until it has computed for that long
# Not multiprocessing's fork server, whose workers run the user's script again.
START = "import sys; sys.path[:] = sys.argv[3:]; from claw.services.fork_server import serve; serve(*sys.argv[1:3])"


class WorkerLostError(TimeoutError):
    """The worker's process ended by itself, so its answer will never come."""


class Worker:
    """One process, which runs one call at a time in its main thread."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._process = psutil.Process(connection.recv())

    def call(self, seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
        try:
            before = self._computed_s()
            self.connection.send((os.getcwd(), function, arguments))
            deadline = time.monotonic() + seconds
            while not self.connection.poll(POLL_S):
                if time.monotonic() > deadline and not self._starved(before + FAIR_SHARE * seconds):
                    raise TimeoutError(f"it took longer than {seconds:g} s")
            error, result = self.connection.recv()
        except (EOFError, ConnectionError, psutil.Error):
            self.close()
            raise WorkerLostError("its process ended") from None
        except BaseException:
            self.close()
            raise
        if error:
            raise error
        return result

    @property
    def ready(self) -> bool:
        """An idle worker says nothing, unless it has ended."""
        return not self.connection.closed and not self.connection.poll()

    def close(self) -> None:
        self.connection.close()
        with suppress(psutil.Error):
            self._process.kill()

    def _computed_s(self) -> float:
        return sum(self._process.cpu_times()[:2])

    def _starved(self, due_s: float) -> bool:
        return self._process.status() == psutil.STATUS_RUNNING and self._computed_s() < due_s


class Workers:
    """A pool that grows while its workers are busy. Each is a copy of a process that has imported `module`."""

    def __init__(self, module: str, patience_s: float = 0.1, most: int | None = None) -> None:
        self._module, self._patience_s, self._most = module, patience_s, most
        self._idle: LifoQueue[Worker] = LifoQueue()
        self._taken: set[Worker] = set()
        self._taking = threading.Lock()
        self._server: socket.socket | None = None

    def call(self, seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
        while not (worker := self.take()):
            pass
        try:
            return worker.call(seconds, function, *arguments)
        finally:
            self.give_back(worker)

    def take(self) -> Worker | None:
        """None if the pool is full, and no worker came free within its patience."""
        with self._taking:  # one at a time, so that quick calls do not each start their own
            try:
                worker = self._idle.get(timeout=self._patience_s if self._taken else 0)
            except Empty:
                if self._most and len(self._taken) >= self._most:
                    return None
                worker = self._start()
            if not worker.ready:
                worker.close()
                worker = self._start()
            self._taken.add(worker)
            return worker

    def give_back(self, worker: Worker) -> None:
        if worker.ready and self._idle.qsize() < (self._most or os.cpu_count() or 1):
            self._idle.put(worker)
        else:
            worker.close()
        self._taken.discard(worker)

    def close(self) -> None:
        if self._server:
            self._stop_server()
            self._server = None

    def _start(self) -> Worker:
        with suppress(EOFError, ConnectionError):
            return self._fork()
        self.close()  # the fork server was killed
        return self._fork()

    def _fork(self) -> Worker:
        ours, theirs = Pipe()
        with theirs:
            if CAN_FORK:
                self._server = self._server or self._start_server()
                socket.send_fds(self._server, [b"."], [theirs.fileno()])
            else:
                multiprocessing.get_context("spawn").Process(target=work, args=[theirs], daemon=True).start()
        return Worker(ours)

    def _start_server(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-c", START, self._module, str(theirs.fileno()), *map(str, sys.path)]
            # In a session of its own, so that Ctrl-C leaves the step's last calls to finish.
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self._stop_server = weakref.finalize(self, _stop, ours, process)
        return ours


def _stop(server: socket.socket, process: subprocess.Popen[bytes]) -> None:
    server.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(1)


_pools: dict[str, Workers] = {}


def call_within(seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
    """Raises what the function raises, or TimeoutError. Importing the function's module is not on the clock."""
    module = function.__module__
    return _pools.setdefault(module, Workers(module)).call(seconds, function, *arguments)

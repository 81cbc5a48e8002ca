"""Starts a run's servers. Each is described by a command, which works both on this machine and on a cluster."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from claw.config import PACKAGE
from claw.config.device import only_gpus
from claw.errors import ClawError
from claw.runtime.child import Child, listen, url_of

# Placeholders in a command and its environment, filled in by the machine that starts it.
HOST, PORT, PYTHON = "<host>", "<port>", "<python>"
CLAW = PYTHON, "-m", "claw"


@dataclass(frozen=True)
class Launch:
    """Describes how to start one server."""

    name: str  # names its log file
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    gpus: int = 0  # reserved for it. With 0, it sees the same GPUs as the run
    port: int = 0
    port_key: str = "its port"  # the config key to name if the port is in use
    if_missing: str = ""  # the remedy to show if the program is not installed
    imports: str = ""  # a folder of this package to put on the program's PYTHONPATH


class Process(Protocol):
    """A running server, on this machine or another."""

    host: str
    url: str

    def running(self) -> bool: ...

    def log_tail(self) -> str: ...

    def receive(self, folder: Path) -> str:
        """Makes the folder's files available to the process, and returns the path at which it can read them."""

    def discard(self, received: str) -> None: ...

    def stop(self) -> None: ...


class Placement(Protocol):
    """Where servers are started: this machine, or a cluster."""

    folder: Path  # the run folder
    gpus: int

    def start(self, launch: Launch) -> Process: ...


def find_program(name: str) -> str | None:
    return shutil.which(name, path=_search_path())


def _search_path() -> str:
    return os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])


class LocalProcess(Child):
    def __init__(self, launch: Launch, logs: Path, host: str, environment: Mapping[str, str]) -> None:
        with listen(host, launch.port, launch.port_key) as listener:
            port = listener.getsockname()[1]
        self.host, self.url = host, url_of(host, port)

        def fill(text: str) -> str:
            return text.replace(HOST, host).replace(PORT, str(port)).replace(PYTHON, sys.executable)

        program, *arguments = map(fill, launch.command)
        found = find_program(program)
        if found is None:
            raise ClawError(f"Cannot find '{program}'. {launch.if_missing}")
        given = {"PATH": _search_path(), **launch.environment, **environment}
        variables = {name: fill(value) for name, value in given.items()}
        if launch.imports:
            folders = [str(PACKAGE / launch.imports), os.environ.get("PYTHONPATH")]
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        super().__init__([found, *arguments], logs / f"{launch.name}.log", variables)

    def receive(self, folder: Path) -> str:
        return str(folder.resolve())

    def discard(self, received: str) -> None:
        """Does nothing, because `receive` made no copy."""


class ThisMachine:
    """A `Placement` that starts servers locally, and divides the GPUs among them."""

    def __init__(self, folder: Path, gpus: Sequence[str] = ()) -> None:
        self.folder, self.gpus, self._free = folder, len(gpus), list(gpus)
        self._given: dict[str, list[str]] = {}  # a replacement gets the GPUs of the one that died

    def start(self, launch: Launch) -> Process:
        if launch.name not in self._given:
            self._given[launch.name], self._free = self._free[: launch.gpus], self._free[launch.gpus :]
        gpus = ",".join(self._given[launch.name])
        return LocalProcess(launch, self.folder / "logs", "127.0.0.1", only_gpus(gpus))

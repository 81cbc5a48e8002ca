"""Servers that a run talks to: child processes that never outlive it, or someone else's at a URL."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

import httpx

from claw import tether
from claw.errors import ClawError, first_line

RETRY_WAITS_S = (0.1, 1.0)
LOG_LINES_SHOWN = 15


class RefusedError(ClawError):
    """The server is well, and did not like the request."""


def listen(host: str, port: int, key: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else first_line(error)
        raise ClawError(
            f"Cannot use port {port} on {host}: {reason}. Set {key} to another, or to 0 for any."
        ) from error


def claim_port(port: int, key: str) -> int:
    """`port` if it is free, or any free port for 0."""
    with listen("127.0.0.1", port, key) as listener:
        return listener.getsockname()[1]


class Child:
    def __init__(self, command: list[str], log: Path, environment: Mapping[str, str]) -> None:
        self.log = log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self.log_start = output.tell()
            self.process = subprocess.Popen(
                [sys.executable, "-P", tether.__file__, *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | {"PYTHONUNBUFFERED": "1"} | dict(environment),
                start_new_session=True,  # Ctrl-C is for the run, which still needs its servers to finish the step
            )

    def last_lines(self) -> str:
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:])

    def stop(self) -> None:
        self.process.communicate()


class Service:
    """An HTTP client that waits for its server to be ready, and explains its death. `group` holds its settings."""

    def __init__(
        self,
        name: str,
        url: str,
        child: Child | None,
        timeout_s: float,
        start_timeout_s: float,
        group: str,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.name, self.url, self.child, self._group = name, url.rstrip("/"), child, group
        self._http = httpx.Client(
            headers=headers, timeout=timeout_s, trust_env=False, limits=httpx.Limits(max_connections=None)
        )
        try:
            self._wait_until_ready(start_timeout_s if child else 0)
        except BaseException:
            self.close()
            raise

    def post(self, route: str, body: Any, headers: Mapping[str, str] | None = None, remedy: str = "") -> httpx.Response:
        """Sends the same request again when the connection drops, so it must be safe to repeat."""
        for wait in (*RETRY_WAITS_S, None):
            try:
                response = self._http.post(self.url + route, json=body, headers=headers)
                if response.is_success:
                    return response
                problem = f"answered {route} with {response.status_code}: {response.text.strip()[:400]}"
                if response.is_client_error or wait is None:
                    break
            except httpx.TimeoutException:
                problem, remedy = (
                    f"did not answer {route} in time.",
                    f"If it is only slow, raise {self._group}.timeout_s.",
                )
                break
            except httpx.TransportError as error:
                problem = f"stopped answering ({first_line(error)})."
                remedy = "The same command with the same run_dir resumes from the last checkpoint."
            time.sleep(wait or 0)
        raise self._error(f"{problem} {remedy}".strip())

    def stream(self, route: str, body: Any) -> Generator[str, None, None]:
        """The answer's lines as they come. What has been passed on cannot be taken back, so there is no retry."""
        try:
            with self._http.stream("POST", self.url + route, json=body) as response:
                if not response.is_success:
                    problem = f"answered {route} with {response.status_code}: {response.read().decode()[:400]}"
                    raise (
                        RefusedError(f"{self.name} {problem}") if response.status_code == 400 else self._error(problem)
                    )
                yield from response.iter_lines()
        except httpx.TransportError as error:
            raise self._error(f"stopped answering ({first_line(error)}).") from error

    def close(self) -> None:
        if self.child:
            self.child.stop()
        self._http.close()

    def _wait_until_ready(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while True:
            try:
                self._http.get(self.url + "/health", timeout=10).raise_for_status()
                return
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                if self.child is None:
                    remedy = f"Start it, or leave {self._group}.url out and the run starts its own."
                    raise self._error(f"does not answer ({first_line(error)}). {remedy}") from error
                if self.child.process.poll() is not None:
                    raise self._error("exited while starting.") from error
                if time.monotonic() > deadline:
                    raise self._error(f"was not ready after {timeout_s:.0f} s.") from error
            time.sleep(0.05)

    def _error(self, problem: str) -> ClawError:
        ending = f"\nThe end of {self.child.log}:\n{self.child.last_lines()}" if self.child else ""
        return ClawError(f"{self.name} at {self.url} {problem}{ending}")

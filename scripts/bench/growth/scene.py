"""One size of a job, and the times of its parts."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx


@dataclass
class Scene:
    size: int
    model: str
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def settings(self) -> list[str]:
        return ["hardware=cpu", "hardware.threads=1", f"model.path={self.model}", "wandb.mode=disabled"]

    @contextmanager
    def timed(self, what: str) -> Iterator[None]:
        """Times with one name add up."""
        started = time.perf_counter()
        yield
        self.seconds[what] = self.seconds.get(what, 0.0) + time.perf_counter() - started

    def request(self, http: httpx.Client, route: str, name: object = "", **body: Any) -> Any:
        """`route` is a method and a path, in which `name` takes the place of ID."""
        method, path = route.split()
        with self.timed(route):
            response = http.request(method, path.replace("ID", str(name)), json=body or None).raise_for_status()
        return response.json() if "json" in response.headers["content-type"] else response.text

"""A Flask app behind claw's guard and limits."""

import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

from flask import Flask, g, request
from werkzeug.exceptions import HTTPException, TooManyRequests

from claw.config.serving import Limits
from claw.services.http.access import OPEN_ROUTES, guard
from claw.services.http.bodies import ApiError


class RateLimit:
    """A token bucket that holds one second's worth."""

    def __init__(self, per_s: int) -> None:
        self._per_s, self._left, self._at, self._lock = per_s, float(per_s), monotonic(), threading.Lock()

    def spend(self) -> bool:
        with self._lock:
            now = monotonic()
            self._left, self._at = min(self._per_s, self._left + (now - self._at) * self._per_s), now
            if self._left < 1:
                return False
            self._left -= 1
            return True


class ConcurrencyLimit:
    """For requests that are under way."""

    def __init__(self, count: int) -> None:
        self._count, self._free = count, threading.Semaphore(count)

    def take(self) -> None:
        if not self._free.acquire(blocking=False):
            raise TooManyRequests(f"{self._count} requests are under way. Try again soon.", retry_after=1)

    def leave(self) -> None:
        self._free.release()


def guarded_app(name: str, limits: Limits, own_key: Callable[[], bool] = lambda: False) -> Flask:
    """The guard comes first, so that a stranger's requests use up nobody's allowance."""
    app, allowance = Flask(name, static_folder=None), RateLimit(limits.requests_per_s)
    app.config["MAX_CONTENT_LENGTH"] = limits.body_bytes
    guard(app, own_key)

    @app.before_request
    def pace() -> None:
        if request.path not in OPEN_ROUTES and not allowance.spend():
            remedy = "Slow down, or raise the server's limits.requests_per_s."
            raise TooManyRequests(f"Over {limits.requests_per_s} requests came in a second. {remedy}", retry_after=1)

    return app


def json_app(name: str, limits: Limits) -> Flask:
    """Each request takes a place, and every refusal is {"error": message}."""
    app, places = guarded_app(name, limits), ConcurrencyLimit(limits.requests)
    app.json.sort_keys = False  # type: ignore[attr-defined]

    @app.before_request
    def take_place() -> None:
        if request.path not in OPEN_ROUTES:
            places.take()
            g.placed = True

    @app.teardown_request
    def leave(_: BaseException | None) -> None:
        if g.pop("placed", False):
            places.leave()

    @app.errorhandler(HTTPException)
    def refuse(error: HTTPException) -> tuple[dict[str, Any], int, list[tuple[str, str]]]:
        return {"error": error.description}, error.code or 500, headers_of(error)

    app.register_error_handler(ApiError, lambda error: ({"error": str(error)}, error.status))
    return app


def headers_of(error: HTTPException) -> list[tuple[str, str]]:
    return [pair for pair in error.get_headers() if pair[0] != "Content-Type"]

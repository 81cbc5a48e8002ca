"""What claw's own servers share: who may ask and how much, reading a body, and running in the background."""

import hmac
import ipaddress
import json
import logging
import os
import threading
from contextlib import ExitStack, suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
from flask import Flask, abort, g, request
from pydantic import BaseModel, ValidationError
from waitress import wasyncore
from waitress.server import create_server
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import HTTPException, TooManyRequests, Unauthorized

from claw.errors import ClawError
from claw.services.child import listen
from claw.services.service import KEY_VARIABLE

OPEN_ROUTES = ("/health", "/healthz")
SPARE_THREADS = 8
CONNECT_TIMEOUT_S = 10

Shape = TypeVar("Shape", bound=BaseModel)


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def read_body(shape: type[Shape]) -> Shape:
    """A field that is null counts as left out."""
    try:
        given = {name: value for name, value in json.loads(request.get_data() or "{}").items() if value is not None}
        # JavaScript cuts strings inside an emoji, and the half that is left cannot be tokenised or stored.
        return shape.model_validate_json(json.dumps(given, ensure_ascii=False).encode(errors="replace"))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or None
        raise ApiError(400, f"{place or 'The body'}: {first['msg']}.", "invalid_value", place) from error
    except (ValueError, AttributeError, RecursionError) as error:
        raise ApiError(400, "The body must be a JSON object.", "invalid_json") from error


def json_app(name: str, body_bytes: int, requests: int) -> Flask:
    """A guarded app with these limits, whose every refusal is {"error": message}."""
    app, places = Flask(name), threading.Semaphore(requests)
    app.config["MAX_CONTENT_LENGTH"] = body_bytes
    app.json.sort_keys = False  # type: ignore[attr-defined]
    guard(app)

    @app.before_request
    def take_place() -> None:
        if request.path not in OPEN_ROUTES:
            if not places.acquire(blocking=False):
                raise TooManyRequests(f"{requests} requests are under way. Try again soon.", retry_after=1)
            g.placed = True

    @app.teardown_request
    def leave(_: BaseException | None) -> None:
        if g.pop("placed", False):
            places.release()

    @app.errorhandler(HTTPException)
    def refuse(error: HTTPException) -> tuple[dict[str, Any], int, list[tuple[str, str]]]:
        return {"error": error.description}, error.code or 500, headers_of(error)

    app.register_error_handler(ApiError, lambda error: ({"error": str(error)}, error.status))
    return app


def headers_of(error: HTTPException) -> list[tuple[str, str]]:
    return [pair for pair in error.get_headers() if pair[0] != "Content-Type"]


def api_key() -> str | None:
    return os.environ.get(KEY_VARIABLE) or None


def credentials() -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if (key := api_key()) else {}


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


def client(url: str, key_variable: str, timeout_s: float) -> httpx.Client:
    """For a server of the user's, which may be far away. A proxy is for other machines."""
    headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get(key_variable)) else {}
    timeout = httpx.Timeout(timeout_s, connect=min(timeout_s, CONNECT_TIMEOUT_S))
    return httpx.Client(base_url=url, headers=headers, timeout=timeout, trust_env=not is_loopback(httpx.URL(url).host))


def check_address(host: str, key: str) -> None:
    if not is_loopback(host) and api_key() is None:
        raise ClawError(f"{key}={host} lets other machines in. Set {KEY_VARIABLE} to a secret first, or leave it out.")


def given_key() -> str:
    return (request.authorization and (request.authorization.token or request.authorization.password)) or ""


def guard(app: Flask, own_keys: str | None = None) -> None:
    """Without a key, only this machine may ask, and no web page on its behalf. Routes under `own_keys` check theirs."""
    key = api_key()

    @app.before_request
    def admit() -> None:
        if key is None and not is_loopback(_parts(f"//{request.host}")[0]):
            abort(403, f"This server answers on loopback only. To reach it by another name, set {KEY_VARIABLE}.")
        if request.origin is not None and _parts(request.origin)[1] != request.host:
            abort(403, "Requests from other sites' pages are refused.")
        unlocked = request.path in OPEN_ROUTES or (own_keys and request.path.startswith(own_keys))
        if key and not unlocked and not hmac.compare_digest(given_key().encode(), key.encode()):
            # Basic makes a browser ask for it, as the password.
            challenge = WWWAuthenticate("basic", {"realm": "claw"})
            raise Unauthorized(f"Give the server's {KEY_VARIABLE} as the API key.", www_authenticate=challenge)


def _parts(url: str) -> tuple[str | None, str | None]:
    with suppress(ValueError):
        return urlsplit(url).hostname, urlsplit(url).netloc
    return None, None


class Server:
    """Takes its port at once, so that a busy one is found before any model loads."""

    def __init__(self, host: str, port: int, key: str) -> None:
        self._stopping, self._closed = ExitStack(), threading.Event()
        self._listener = self._stopping.enter_context(listen(host, port, key))
        self.thread: threading.Thread | None = None
        host, port = self._listener.getsockname()[:2]
        shown = "127.0.0.1" if ipaddress.ip_address(host).is_unspecified else host
        self.url = f"http://{f'[{shown}]' if ':' in shown else shown}:{port}"

    def start(self, app: Flask, requests: int) -> threading.Thread:
        """There are more threads than `requests`, so that the next one is refused at once and not queued."""
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        channels: dict[int, Any] = {}
        waitress = create_server(
            app,
            channels,
            sockets=[self._listener],
            threads=requests + SPARE_THREADS,
            connection_limit=4 * (requests + SPARE_THREADS),
            max_request_body_size=4 * app.config["MAX_CONTENT_LENGTH"],  # up to here, the app refuses in its own words
        )
        self.thread = threading.Thread(target=self._serve, args=[channels], daemon=True)
        self.thread.start()
        self._stopping.callback(wasyncore.close_all, channels)
        self._stopping.callback(self.thread.join)
        self._stopping.callback(self._closed.set)
        self._stopping.callback(waitress.task_dispatcher.shutdown)  # gives the requests under way a few seconds
        return self.thread

    def close(self) -> None:
        self._stopping.close()

    def _serve(self, channels: dict[int, Any]) -> None:
        while not self._closed.is_set():
            wasyncore.loop(timeout=0.1, use_poll=True, map=channels, count=1)

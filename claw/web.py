"""What claw's own servers share: who may ask, and running in the background."""

import hmac
import ipaddress
import logging
import os
import threading
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import urlsplit

from flask import Flask, abort, request
from waitress import wasyncore
from waitress.server import create_server
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Unauthorized

from claw.errors import ClawError
from claw.services import listen

KEY_VARIABLE = "CLAW_API_KEY"  # not a setting, since settings are stored and sent to W&B
OPEN_ROUTES = ("/health", "/healthz")
SPARE_THREADS = 8


def api_key() -> str | None:
    return os.environ.get(KEY_VARIABLE) or None


def credentials() -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if (key := api_key()) else {}


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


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

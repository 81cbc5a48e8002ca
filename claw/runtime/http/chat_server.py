"""A client for any OpenAI-compatible server, such as a judge or a model to be scored."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import httpx

from claw.config.addresses import shown_url
from claw.errors import first_line
from claw.markup import Json
from claw.runtime.calls import RefusedError, Result, UnavailableError
from claw.runtime.http.client import client_for, post

log = logging.getLogger(__name__)

OPTIONAL = "temperature", "seed"  # some hosted models refuse these


class ChatServer:
    def __init__(
        self, url: str, model: str | None, choose: Callable[[list[str]], str], key_variable: str, timeout_s: float
    ) -> None:
        """With no `model`, `choose` picks one of those that the server lists."""
        self.url = shown_url(url)
        self._refused: set[str] = set()
        try:
            base = httpx.URL(url)
            if not base.path.strip("/"):
                base = base.join("/v1")
            self._http = client_for(str(base), key_variable, timeout_s)
            self.model = model or choose(self._listed_models())
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            raise UnavailableError(f"{self.url} lists no model ({shown_url(first_line(error))}).") from error

    def ask(self, request: Json, read: Callable[[Any], Result]) -> Result:
        """Posts a chat completion. If the server refuses a field that can be spared, it asks again without it."""
        body = {key: value for key, value in request.items() if key not in self._refused}
        body["model"] = self.model
        if "max_tokens" not in body:  # OpenAI's reasoning models take only this name, and Ollama only the other
            body["max_completion_tokens"] = request["max_tokens"]
        try:
            return post(self._http, "chat/completions", body, read)
        except RefusedError as error:
            refused = _refused_fields(str(error).lower()).intersection(body)
            if not refused:
                raise
        if "temperature" in refused:
            _warn_of_temperature(self.url)
        self._refused |= refused
        return self.ask(request, read)

    def close(self) -> None:
        self._http.close()

    def _listed_models(self) -> list[str]:
        answer = self._http.get("models").raise_for_status().json()
        return [one["id"] for one in answer["data"]]


def _refused_fields(error: str) -> set[str]:
    if "unsupported" in error and "max_completion_tokens" in error:
        return {"max_tokens"}
    return {name for name in OPTIONAL if name in error}


@cache
def _warn_of_temperature(url: str) -> None:
    log.warning("The server at %s refuses a temperature, so it samples at its own.", url)

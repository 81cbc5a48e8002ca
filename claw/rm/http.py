"""A reward model at a URL."""

import os
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from claw.rm.client import ScoringError
from claw.services.calls import CallError, retry
from claw.services.http.client import client_for, post

DEFAULT_URL, URL_VARIABLE, KEY_VARIABLE = "http://127.0.0.1:28080", "RM_API_URL", "CLAW_RM_API_KEY"


class HttpBackend:
    def __init__(self, url: str | None = None, *, timeout_s: float = 300, retries: int = 2) -> None:
        self.url, self._retries = (url or os.environ.get(URL_VARIABLE) or DEFAULT_URL).rstrip("/"), retries
        self._http = client_for(self.url, KEY_VARIABLE, timeout_s)

    def score_batch(self, states: Sequence[Any], max_length: int) -> Any:
        body = {"states": states, "max_length": max_length}
        try:
            return retry(lambda: post(self._http, "score_batch", body, itemgetter("scores")), self._retries)
        except CallError as error:
            raise ScoringError(f"The reward model at {self.url} gave no scores. {error}") from error

    def close(self) -> None:
        self._http.close()

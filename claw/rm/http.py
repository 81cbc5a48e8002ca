"""A reward model at a URL."""

import os
import random
from collections.abc import Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import sleep, time
from typing import Any

import httpx

from claw.errors import first_line
from claw.rm.client import ScoringError
from claw.web.access import client_for

DEFAULT_URL, URL_VARIABLE, KEY_VARIABLE = "http://127.0.0.1:28080", "RM_API_URL", "RM_API_KEY"
PASSING = (408, 429, 500, 502, 503, 504)  # the statuses that another attempt can mend
FIRST_WAIT_S, LONGEST_WAIT_S = 1.0, 60.0


class HttpBackend:
    def __init__(self, url: str | None = None, timeout_s: float = 300, attempts: int = 3) -> None:
        self.url, self._attempts = (url or os.environ.get(URL_VARIABLE) or DEFAULT_URL).rstrip("/"), attempts
        self._http = client_for(self.url, KEY_VARIABLE, timeout_s)

    def score_batch(self, states: Sequence[Any], max_length: int) -> Any:
        for attempt in range(self._attempts):
            wait_s = FIRST_WAIT_S * 2**attempt * random.uniform(1, 1.25)
            try:
                response = self._http.post("score_batch", json={"states": states, "max_length": max_length})
            except httpx.RequestError as error:
                problem = f"did not answer ({first_line(error)})"
            else:
                with suppress(ValueError, LookupError, TypeError, RecursionError):
                    if response.is_success:
                        return response.json()["scores"]
                problem = f"answered {response.status_code}: {response.text.strip()[:200]}"
                if response.status_code not in PASSING:
                    break
                wait_s = max(wait_s, _asked_wait_s(response))
            if attempt + 1 < self._attempts:
                sleep(min(wait_s, LONGEST_WAIT_S))
        raise ScoringError(f"The reward model at {self.url} {problem}")

    def close(self) -> None:
        self._http.close()


def _asked_wait_s(response: httpx.Response) -> float:
    """Retry-After is seconds, or a date."""
    asked = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return float(asked) if asked.isdecimal() else parsedate_to_datetime(asked).timestamp() - time()
    return 0.0

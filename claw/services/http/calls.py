"""Calls to a judge or a reward model of the user's, which may be far away, busy or down."""

import os
import random
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import sleep, time
from typing import Any, TypeVar

import httpx

from claw.errors import first_line
from claw.services.http.access import is_loopback

CONNECT_TIMEOUT_S = 10
PASSING = (408, 429, 500, 502, 503, 504)  # the statuses that another attempt can mend
FIRST_WAIT_S, LONGEST_WAIT_S = 1.0, 60.0

Answer = TypeVar("Answer")


class CallError(Exception):
    def __init__(self, problem: object, final: bool = False, wait_s: float | None = None) -> None:
        """After a `final` one, no other attempt can succeed. `wait_s` is the least wait, where waiting can help."""
        super().__init__(problem)
        self.final, self.wait_s = final, wait_s


def client_for(url: str, key_variable: str, timeout_s: float) -> httpx.Client:
    """A proxy is for other machines."""
    headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get(key_variable)) else {}
    timeout = httpx.Timeout(timeout_s, connect=min(timeout_s, CONNECT_TIMEOUT_S))
    return httpx.Client(base_url=url, headers=headers, timeout=timeout, trust_env=not is_loopback(httpx.URL(url).host))


def post(client: httpx.Client, route: str, body: Any, read: Callable[[Any], Answer]) -> Answer:
    """`read` picks the answer out of its JSON."""
    try:
        response = client.post(route, json=body)
    except httpx.RequestError as error:
        raise CallError(f"It did not answer ({first_line(error)}).", wait_s=0) from error
    if response.is_success:
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            return read(response.json())
    problem = f"It answered {response.status_code}: {response.text.strip()[:200]}"
    raise CallError(problem, final=response.status_code not in PASSING, wait_s=_asked_wait_s(response))


def insist(attempt: Callable[[int], Answer], retries: int) -> Answer | CallError:
    """`attempt` gets its number. Gives the answer, or the last error."""
    for number in range(retries + 1):
        try:
            return attempt(number)
        except CallError as error:
            failure = error
        if failure.final or number == retries:
            break
        if failure.wait_s is not None:
            sleep(min(LONGEST_WAIT_S, max(failure.wait_s, FIRST_WAIT_S * 2**number * random.uniform(1, 1.25))))
    return failure


def _asked_wait_s(response: httpx.Response) -> float:
    """Retry-After is seconds, or a date."""
    asked = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return float(asked) if asked.isdecimal() else parsedate_to_datetime(asked).timestamp() - time()
    return 0.0

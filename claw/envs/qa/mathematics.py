"""math-verify, in a process that can be ended. In a thread, a reply such as 9^9^9 would hold the whole server."""

import atexit
import logging
import multiprocessing
import threading
from functools import cache
from multiprocessing.pool import Pool

TIMEOUT_S, MAX_CHARS = 5.0, 2000

_one_at_a_time = threading.Lock()


def equal(given: str, wanted: str) -> bool:
    """What cannot be shown equal in time is not, as in math-verify itself."""
    with _one_at_a_time:
        try:
            return _worker().apply_async(_verify, (given[-MAX_CHARS:], wanted)).get(TIMEOUT_S)
        except multiprocessing.TimeoutError:
            _worker().terminate()
            _worker.cache_clear()
            return False


@cache
def _worker() -> Pool:
    worker = multiprocessing.get_context("spawn").Pool(1)
    atexit.register(worker.terminate)
    worker.apply(_verify, ("$1$", "$1$"))  # the slow imports are not on the clock
    return worker


def _verify(given: str, wanted: str) -> bool:
    import math_verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    parsed = (math_verify.parse(text, parsing_timeout=None) for text in (wanted, given))
    return bool(math_verify.verify(*parsed, timeout_seconds=None))

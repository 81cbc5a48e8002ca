"""The first Ctrl-C asks the run to stop after this step. The second stops it now."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

STOPPING = "Stopping after this step. Press Ctrl-C again to stop now, at the last checkpoint."


@contextmanager
def graceful_interrupts() -> Iterator[Callable[[], bool]]:
    """Gives a function that tells whether a stop was asked for. SIGTERM, which schedulers send, counts too."""
    asked = threading.Event()

    def handle(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()
        threading.Thread(target=log.info, args=[STOPPING]).start()  # this thread may be in the middle of a write

    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield asked.is_set
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)

"""In every Python process of a scene: SIGUSR1 cuts all of its TCP connections."""

import gc
import signal
import socket
from contextlib import suppress


def cut_connections(*_: object) -> None:
    for found in gc.get_objects():
        if type(found) is socket.socket and found.family == socket.AF_INET:
            with suppress(OSError):
                found.getpeername()  # a listener has none
                found.shutdown(socket.SHUT_RDWR)


signal.signal(signal.SIGUSR1, cut_connections)

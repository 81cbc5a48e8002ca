"""Which replica writes a reply: the one that has its prefix, or else the one with the fewest tokens ahead of it."""

import threading

from claw.policy.engine import Request

MAX_PREFIX_KEYS = 16_384


class Router:
    def __init__(self, replicas: int) -> None:
        self._tokens = [0] * replicas
        self._homes: dict[int, int] = {}  # the least recently used first
        self._lock = threading.Lock()

    def assign(self, request: Request) -> int:
        prefix_key = hash(request.prompt.ids) if request.prefix_key is None else request.prefix_key
        with self._lock:
            home = self._homes.pop(prefix_key, self._tokens.index(min(self._tokens)))
            self._homes[prefix_key] = home
            if len(self._homes) > MAX_PREFIX_KEYS:
                del self._homes[next(iter(self._homes))]
            replica = home if request.replica is None else request.replica
            self._tokens[replica] += _size(request)
        return replica

    def release(self, request: Request, replica: int) -> None:
        with self._lock:
            self._tokens[replica] -= _size(request)


def _size(request: Request) -> int:
    return len(request.prompt.ids) + request.max_tokens

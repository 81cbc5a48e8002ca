"""Spreads requests over the replicas, and keeps each version for as long as a reply is being written with it."""

import shutil
import threading
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from claw.config.schema import PARALLEL_REPLIES, Config, Tuning, VllmConfig
from claw.engines.altered import alter_folder
from claw.engines.engine import BASE, TRIAL, Request
from claw.engines.vllm.allowed import complete_in_parts
from claw.engines.vllm.launch import launch
from claw.engines.vllm.replica import Replica
from claw.errors import ClawError, writing
from claw.model.loading.paths import find_parts
from claw.model.network import Weights
from claw.records import Completion
from claw.runtime.placement import Placement

MAX_PREFIX_KEYS = 16_384


class Router:
    """Sends a request to the replica that has its prefix, or else to the one with the fewest tokens queued."""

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


class VllmEngine:
    kept_tokens = None

    def __init__(self, config: Config, weights: Weights, placement: Placement) -> None:
        settings = config.engine
        assert isinstance(settings, VllmConfig)
        self._weights = weights
        self._attached = settings.url is not None
        self.keeps_versions = config.model.tuning is Tuning.lora
        self.replicas = 1 if self._attached else settings.replicas or 1
        self._published = placement.folder.resolve() / "published"
        self._folders: dict[int, Path | None] = {BASE: None}  # of each version's weights
        self._served = BASE
        self._swapping = False
        self._closed = False
        self._loaded: set[Path] = set()
        self._users: Counter[Path | None] = Counter()
        self._changed = threading.Condition()
        self._router = Router(self.replicas)
        self._threads = ThreadPoolExecutor((settings.max_parallel_replies or PARALLEL_REPLIES) * self.replicas)
        self._probes = ThreadPoolExecutor(8)
        self._replicas: list[Replica] = []
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, self._published, ignore_errors=True)
            for number in range(self.replicas):
                command = launch(config, settings, weights, number)
                self._replicas.append(Replica(settings, placement, command, full_tuning=not self.keeps_versions))
                stack.enter_context(closing(self._replicas[-1].service))
            for replica in self._replicas:
                replica.ready()
            if self.keeps_versions and find_parts(config.model.path).adapter:  # no training has changed it yet
                self.publish(BASE)
            self._stack = stack.pop_all()

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        probing = any(request.replica is not None for request in requests)  # a probe does not queue behind replies
        threads = self._probes if probing else self._threads
        return list(threads.map(self._complete, requests, [self._router.assign(one) for one in requests]))

    def publish(self, version: int) -> None:
        # vLLM keys its prefix cache by the adapter's name, so no name is ever used twice.
        folder = self._published / f"claw-{version}-{uuid.uuid4().hex[:8]}"
        with writing(folder):
            self._weights.save_weights(folder)
            alter_folder(version, folder)
        with self._swap(version), ThreadPoolExecutor(self.replicas) as threads:
            list(threads.map(lambda replica: replica.load(folder), self._replicas))
            self._loaded.add(folder)
            self._folders[version] = folder

    def serve(self, version: int) -> None:
        with self._changed:
            self._served = version
            self._folders = {kept: self._folders[kept] for kept in (BASE, version)}
            idle = self._loaded - {*self._folders.values(), *self._users}
        for folder in idle:
            for replica in self._replicas:
                replica.unload(folder)
            self._loaded.remove(folder)
            shutil.rmtree(folder)

    def clear_cache(self) -> None:
        """vLLM batches by timing, so its last bits never repeat anyway."""

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for threads in (self._threads, self._probes):
            threads.shutdown(wait=False, cancel_futures=True)
        if self._attached:
            self._folders[BASE] = None
            with suppress(ClawError):
                self.serve(BASE)
        self._stack.close()

    def _complete(self, request: Request, replica: int) -> Completion:
        try:
            with self._using_version(request.version) as (version, folder):
                name = folder.name if folder and self.keeps_versions else None
                tokens = complete_in_parts(request, partial(self._replicas[replica].complete, name=name))
        finally:
            self._router.release(request, replica)
        return request.completion([token.id for token in tokens], [token.logprob for token in tokens], version)

    def _can_answer(self, version: int | None) -> bool:
        """In full tuning a trial takes the place of the served weights, so replies wait for the next publish."""
        return not self._swapping and (self._served != TRIAL or version == TRIAL)

    @contextmanager
    def _using_version(self, version: int | None) -> Iterator[tuple[int, Path | None]]:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._can_answer(version))
            if self._closed:
                raise ClawError("The run has ended.")
            version = self._served if version is None else version
            assert self.keeps_versions or version == self._served
            folder = self._folders[version]
            self._users.update([folder])
        try:
            yield version, folder
        finally:
            with self._changed:
                self._users -= Counter([folder])
                self._changed.notify_all()

    @contextmanager
    def _swap(self, version: int) -> Iterator[None]:
        """In full tuning, new weights replace the old: waits for the replies under way, and holds back new ones."""
        with self._changed:
            self._swapping = not self.keeps_versions
            self._changed.wait_for(lambda: not (self._swapping and self._users))
        try:
            yield
            if self._swapping:
                self._served = version
        finally:
            with self._changed:
                self._swapping = False
                self._changed.notify_all()

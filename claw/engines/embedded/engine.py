"""The embedded engine: it samples in the run's process, with a copy of each version's adapter.

It has no thread of its own. One of the callers drives the batch for all of them, and when its own replies are done,
another takes over. The rest wait for their replies or for their turn.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch

from claw.config.schema import MIN_CACHE_TOKENS, PARALLEL_REPLIES, Config, EmbeddedConfig
from claw.engines.altered import alter_snapshot
from claw.engines.embedded.sampling import Draw, sample_tokens
from claw.engines.embedded.scheduler import Generation, Scheduler, Version
from claw.engines.engine import BASE, TRIAL, Request
from claw.engines.grammar import next_mask
from claw.model.hardware.transfer import take
from claw.model.network import Weights
from claw.model.weights.lora import Adapter
from claw.records import Completion
from claw.runtime.placement import Placement

Value = TypeVar("Value")


class EmbeddedEngine:
    keeps_versions, replicas = True, 1

    def __init__(self, config: Config, weights: Weights, placement: Placement | None = None) -> None:
        assert isinstance(config.engine, EmbeddedConfig)
        self._weights, network = weights, weights.local()
        parallel = config.engine.max_parallel_replies or PARALLEL_REPLIES
        self._scheduler = Scheduler(parallel, config.engine.cache_tokens or MIN_CACHE_TOKENS, network.context_tokens)
        self._served = Version(BASE, network.base, network.base_adapter, self._scheduler.pool)
        self._versions = {BASE: self._served}
        self._spare: list[Adapter] = []  # of versions that have gone. A new version is copied into one
        self._changed = threading.Condition()
        self._driven = False

    @property
    def kept_tokens(self) -> int | None:
        return self._scheduler.kept_tokens if self._served.cache.keeps_prefixes else None

    def publish(self, version: int) -> None:
        self._set_versions({number: one for number, one in self._versions.items() if number != TRIAL})
        network, adapter = self._weights.local().snapshot(self._spare.pop() if self._spare else None)
        alter_snapshot(version, network, adapter)
        published = Version(version, network, adapter, self._scheduler.pool)
        weakref.finalize(published, self._spare.append, adapter)
        self._set_versions(self._versions | {version: published})

    def serve(self, version: int) -> None:
        self._served = self._versions[version]
        self._set_versions({BASE: self._versions[BASE], version: self._served})

    def clear_cache(self) -> None:
        with self._changed:
            if not (self._driven or self._scheduler.active):
                self._scheduler.keep_only([])

    def close(self) -> None:
        self.clear_cache()

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        generations = [
            Generation(r, self._served if r.version is None else self._versions[r.version]) for r in requests
        ]
        with self._changed:
            self._scheduler.waiting += sorted(generations, key=lambda one: one.request.prompt.ids)  # by shared prefix
            self._changed.wait_for(lambda: _done(generations) or not self._driven)
            if driving := not _done(generations):
                self._driven = True
        if driving:
            self._drive(generations)
        for generation in generations:
            if generation.error:
                raise generation.error
        return [one.request.completion(one.ids, one.logprobs, one.version.number, one.masks) for one in generations]

    def _set_versions(self, versions: dict[int, Version]) -> None:
        with self._changed:
            self._versions = versions
            if not self._driven:
                self._scheduler.keep_only(list(versions.values()))

    @torch.inference_mode()
    def _drive(self, own_generations: list[Generation]) -> None:
        scheduler = self._scheduler
        while True:
            try:
                self._take_pass()
            except BaseException as error:  # such as Ctrl-C
                for generation in [*scheduler.active, *own_generations]:
                    if not generation.done:
                        generation.fail(error)
                        scheduler.forget(generation.version)  # its cache may be half written
            if any(generation.done for generation in scheduler.active) or _done(own_generations):
                with self._changed:
                    scheduler.drop_finished()
                    scheduler.keep_only(list(self._versions.values()))
                    self._driven = not _done(own_generations)
                    self._changed.notify_all()
                    if not self._driven:
                        return

    def _take_pass(self) -> None:
        """Draws a token for each active reply. After an error they go one by one, so that only its cause fails."""
        scheduler = self._scheduler
        try:
            scheduler.fill()
            for version in dict.fromkeys(generation.version for generation in scheduler.active):
                self._advance(version, [one for one in scheduler.active if one.version is version])
        except Exception:
            if not scheduler.active:
                raise
            for version in {generation.version for generation in scheduler.active}:
                scheduler.forget(version)
            for generation in scheduler.active:
                self._advance_alone(generation)

    def _advance_alone(self, generation: Generation) -> None:
        try:
            if not generation.done:
                generation.catch_up()
                self._advance(generation.version, [generation])
        except Exception as error:
            generation.fail(error)
            self._scheduler.forget(generation.version)

    def _advance(self, version: Version, generations: list[Generation]) -> None:
        """Replies that are the same so far have one cursor, and cost as much as one."""
        cursors = _numbered(generation.cursor for generation in generations)
        states = version.cache.states(list(cursors))
        alike = defaultdict(list)
        for generation in generations:
            request = generation.request
            key = request.temperature, request.allowed, request.top_k, request.top_p, not generation.matcher
            alike[key].append(generation)
        for (temperature, allowed, *_), some in alike.items():
            contexts = [(cursors[one.cursor], next_mask(one.matcher) if one.matcher else None) for one in some]
            distinct = _numbered(contexts)
            masks = [mask for _, mask in distinct if mask]
            logprobs = version.network.logprobs(take(states, [row for row, _ in distinct]), temperature, allowed, masks)
            draws = [Draw(one.request, distinct[at], one.uniform) for one, at in zip(some, contexts, strict=True)]
            for generation, token, (_, mask) in zip(some, sample_tokens(logprobs, draws), contexts, strict=True):
                try:
                    generation.add_token(token, mask)
                except Exception as error:  # the listener raised. It has seen this token, so there is no retry
                    generation.fail(error)


def _numbered(values: Iterable[Value]) -> dict[Value, int]:
    """The distinct values, each with its place among them."""
    return {value: place for place, value in enumerate(dict.fromkeys(values))}


def _done(generations: list[Generation]) -> bool:
    return all(generation.done for generation in generations)

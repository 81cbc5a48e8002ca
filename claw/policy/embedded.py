"""The embedded engine: it samples in the run's process, with a copy of each version's adapter.

It has no thread of its own. One of the callers drives the batch for all of them, and when its own replies are done,
another takes over. The rest wait for their replies or for their turn.
"""

import logging
import random
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from claw.config.schema import MIN_CACHE_TOKENS, PARALLEL_REPLIES, Config, EmbeddedConfig
from claw.model.lora import Adapter, use_adapter
from claw.model.network import Network, Weights
from claw.model.transfer import on_device, take
from claw.policy.engine import BASE, TRIAL, Request, Token
from claw.policy.grammar import next_mask
from claw.policy.trial import scramble_snapshot
from claw.records import Completion
from claw.services.placement import Placement

log = logging.getLogger(__name__)

KEPT_SHARE = 3 / 4  # of a full cache, when it makes room


class Version:
    """One published version of the weights, with its own prefix cache."""

    def __init__(self, number: int, network: Network, adapter: Adapter) -> None:
        self.number, self.network, self.adapter = number, network, adapter
        self.clear_cache()

    def clear_cache(self) -> None:
        self.cache = self.network.runner.new_cache()


@dataclass
class Generation:
    """A reply being generated. It has its own random stream, so the rest of the batch does not affect it."""

    request: Request
    version: Version
    stream: random.Random
    cursor: Any = None
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    masks: list[str] = field(default_factory=list)
    done: bool = False
    error: BaseException | None = None

    def __post_init__(self) -> None:
        self.matcher = self.request.grammar.matcher() if self.request.grammar else None

    def add_token(self, token: Token, mask: str | None) -> None:
        if self.matcher and mask:
            self.matcher.consume_token(token.id)
            self.masks.append(mask)
        self.ids.append(token.id)
        self.logprobs.append(token.logprob)
        enough = self.request.ends_at(token)
        self.done = enough or token.id in self.request.stop_ids or len(self.ids) == self.request.max_tokens


class EmbeddedEngine:
    keeps_versions, replicas = True, 1

    def __init__(self, config: Config, weights: Weights, placement: Placement | None = None) -> None:
        assert isinstance(config.engine, EmbeddedConfig)
        self._weights, network = weights, weights.local()
        self._parallel = config.engine.max_parallel_replies or PARALLEL_REPLIES
        self._cache_tokens = config.engine.cache_tokens or MIN_CACHE_TOKENS
        self._kept_tokens, self._warned = int(KEPT_SHARE * self._cache_tokens), False
        self._served = Version(BASE, network.base, network.base_adapter)
        self._versions = {BASE: self._served}
        self._changed = threading.Condition()
        self._driven = False
        self._waiting: deque[Generation] = deque()
        self._active: list[Generation] = []

    @property
    def kept_tokens(self) -> int | None:
        return self._kept_tokens if self._served.cache.keeps_prefixes else None

    def publish(self, version: int) -> None:
        self._versions.pop(TRIAL, None)  # it may be a whole model
        snapshot = self._weights.local().snapshot()
        if version == TRIAL:
            scramble_snapshot(*snapshot)
        self._versions[version] = Version(version, *snapshot)

    def serve(self, version: int) -> None:
        self._served = self._versions[version]
        self._versions = {BASE: self._versions[BASE], version: self._served}

    def clear_cache(self) -> None:
        with self._changed:
            if not (self._driven or self._active):
                for version in self._versions.values():
                    version.clear_cache()

    def close(self) -> None:
        self.clear_cache()

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        generations = [
            Generation(r, self._served if r.version is None else self._versions[r.version], random.Random(r.seed))
            for r in requests
        ]
        with self._changed:
            self._waiting += sorted(generations, key=lambda one: one.request.prompt.ids)  # groups shared prefixes
            self._changed.wait_for(lambda: _done(generations) or not self._driven)
            if driving := not _done(generations):
                self._driven = True
        if driving:
            self._drive(generations)
        for generation in generations:
            if generation.error:
                raise generation.error
        return [one.request.completion(one.ids, one.logprobs, one.version.number, one.masks) for one in generations]

    @torch.inference_mode()
    def _drive(self, own_generations: list[Generation]) -> None:
        while True:
            try:
                self._admit()
                for version in dict.fromkeys(generation.version for generation in self._active):
                    self._advance(version, [generation for generation in self._active if generation.version is version])
            except BaseException as error:
                for generation in (
                    generation for generation in [*self._active, *own_generations] if not generation.done
                ):
                    generation.error, generation.done = error, True
                    generation.version.clear_cache()  # it may be half written
            if any(generation.done for generation in [*self._active, *own_generations]):
                with self._changed:
                    self._active = [generation for generation in self._active if not generation.done]
                    self._driven = not _done(own_generations)
                    self._changed.notify_all()
                    if not self._driven:
                        return

    def _admit(self) -> None:
        """A finished reply frees its place at once. A full cache makes room when its last reply ends."""
        while self._waiting and len(self._active) < self._parallel:
            version = self._waiting[0].version
            promised = sum(d.request.max_tokens - len(d.ids) for d in self._active if d.version is version)
            if not promised:
                self._make_room(version)
            elif len(version.cache) + promised >= self._cache_tokens:
                return
            if not (generation := self._waiting.popleft()).done:
                self._active.append(generation)
                generation.cursor = version.cache.add(generation.request.prompt.ids)

    def _make_room(self, version: Version) -> None:
        """Keeps less than usual if a full batch needs the room, and the waiting prompts have little use for it."""
        requests = [one.request for one in list(self._waiting) if one.version is version]
        batch = requests[: self._parallel]
        if len(version.cache) + (written := sum(one.max_tokens for one in batch)) < self._cache_tokens:
            return
        prompts = {request.prompt.ids for request in requests}
        held, needed = sum(map(version.cache.held, prompts)), written + sum(map(len, {one.prompt.ids for one in batch}))
        version.cache.shrink(min(self._kept_tokens, max(held, self._cache_tokens - needed)))
        lost = held - sum(map(version.cache.held, prompts))
        if lost > self._cache_tokens - self._kept_tokens and not self._warned:
            self._warned = True
            log.warning(
                "The conversations under way do not fit the prefix cache of %d tokens, so some are read again. "
                "Raise engine.cache_tokens, or lower env.parallel.",
                self._cache_tokens,
            )

    def _advance(self, version: Version, generations: list[Generation]) -> None:
        with use_adapter(version.adapter):
            states = version.cache.states([generation.cursor for generation in generations])
        alike = defaultdict(list)
        for row, generation in enumerate(generations):
            alike[generation.request.temperature, generation.request.allowed, not generation.matcher].append(row)
        for (temperature, allowed, _), rows in alike.items():
            masks = [next_mask(matcher) for row in rows if (matcher := generations[row].matcher)]
            logprobs = version.network.logprobs(take(states, rows), temperature, allowed, masks)
            draws = [(generations[row].request, generations[row].stream.random()) for row in rows]
            for row, token, mask in zip_longest(rows, _sample_tokens(logprobs, draws), masks):
                generations[row].add_token(token, mask)
        for generation in generations:
            if not generation.done:
                generation.cursor = version.cache.add(generation.ids[-1:], generation.cursor)


def _done(generations: list[Generation]) -> bool:
    return all(generation.done for generation in generations)


def _sample_tokens(logprobs: Tensor, rows: Sequence[tuple[Request, float]]) -> list[Token]:
    """Each row has its request, and a uniform number. The requests share a temperature and their allowed tokens."""
    requests, uniforms = zip(*rows, strict=True)
    ids = requests[0].allowed or range(logprobs.shape[1])
    if requests[0].temperature == 0:
        columns = logprobs.argmax(1, keepdim=True)
    else:
        chances = logprobs.exp()
        for row, request in enumerate(requests):
            if request.top_k or request.top_p < 1:
                _truncate(chances[row], request)
        columns = _invert(chances, uniforms)
    drawn = zip(columns[:, 0].tolist(), logprobs.gather(1, columns)[:, 0].tolist(), strict=True)
    return [
        Token(ids[column], logprob, _likeliest(row, request.alternatives, ids))
        for (column, logprob), row, request in zip(drawn, logprobs, requests, strict=True)
    ]


def _truncate(chances: Tensor, request: Request) -> None:
    top, columns = chances.topk(min(request.top_k or len(chances), len(chances)))
    chances.zero_()[columns] = top * (top.cumsum(0) - top <= request.top_p * top.sum())


def _invert(chances: Tensor, uniforms: Sequence[float]) -> Tensor:
    """[rows, 1] columns, by inverting each row's cumulative distribution. In fp32 the sum would lose rare tokens."""
    cumulative = chances.cumsum(1, dtype=torch.float64)
    points = on_device(torch.tensor(uniforms, dtype=torch.float64), chances.device)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points, right=True).clamp(max=chances.shape[1] - 1)


def _likeliest(logprobs: Tensor, count: int, ids: Sequence[int]) -> list[tuple[int, float]]:
    if not count:
        return []
    top, columns = logprobs.topk(min(count, len(logprobs)))
    return [(ids[column], logprob) for column, logprob in zip(columns.tolist(), top.tolist(), strict=True)]

"""Decides which replies the embedded engine works on, so that their tokens fit its cache.

A reply gets room as it grows. When the cache is full, what no reply needs goes first, and then the newest replies wait.
"""

import logging
import random
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from claw.engines.engine import Request, Token
from claw.model.decoding.pool import Pool
from claw.model.network import Network
from claw.model.weights.lora import Adapter
from claw.records import Ids

log = logging.getLogger(__name__)

KEPT_SHARE = 3 / 4  # of a full cache, when it makes room
RUNNING_SHARE = 7 / 8  # of the cache, that the replies which go on may hold after others had to wait
HEADROOM = 32  # tokens that each reply must have room for, before another joins


class Version:
    """One published version of the weights, with its own prefix cache."""

    def __init__(self, number: int, network: Network, adapter: Adapter, pool: Pool) -> None:
        self.number, self.network, self.adapter = number, network, adapter
        self.cache = network.runner.new_cache(pool, adapter)


@dataclass(eq=False)
class Generation:
    """A reply being generated. It has its own random stream, so the rest of the batch does not affect it."""

    request: Request
    version: Version
    cursor: Any = None  # in its version's cache
    cached: int = 0  # of its tokens, with the prompt's
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    masks: list[str] = field(default_factory=list)
    done: bool = False
    error: BaseException | None = None

    def __post_init__(self) -> None:
        self.matcher = self.request.grammar.matcher() if self.request.grammar else None
        self._stream = random.Random(self.request.seed)
        self.uniform = self._stream.random()  # draws its next token

    @property
    def tokens(self) -> Ids:
        return self.request.prompt.ids + tuple(self.ids)

    @property
    def length(self) -> int:
        return len(self.request.prompt.ids) + len(self.ids)

    @property
    def headroom(self) -> int:
        return min(HEADROOM, self.request.max_tokens - len(self.ids))

    def add_token(self, token: Token, mask: str | None) -> None:
        if self.matcher and mask:
            self.matcher.consume_token(token.id)
            self.masks.append(mask)
        self.ids.append(token.id)
        self.logprobs.append(token.logprob)
        self.uniform = self._stream.random()
        enough = self.request.ends_at(token)
        self.done = enough or token.id in self.request.stop_ids or len(self.ids) == self.request.max_tokens

    def fail(self, error: BaseException) -> None:
        self.error, self.done = error, True

    def catch_up(self) -> None:
        """Adds to the cache the tokens that it lacks."""
        if (missing := self.length - self.cached) > 0:
            new = self.ids[-missing:] if self.cached else self.tokens
            self.cursor, self.cached = self.version.cache.add(new, self.cursor), self.length

    def leave_cache(self) -> None:
        self.cursor, self.cached = None, 0


class Scheduler:
    """Only the thread that drives the engine calls it, though any may add to `waiting`."""

    def __init__(self, parallel: int, cache_tokens: int, context_tokens: int) -> None:
        self.pool = Pool(max(cache_tokens, context_tokens + HEADROOM))  # one reply always fits
        self.kept_tokens = int(KEPT_SHARE * cache_tokens)
        self.waiting: deque[Generation] = deque()
        self.active: list[Generation] = []
        self._parallel, self._limit = parallel, cache_tokens
        self._versions: list[Version] = []  # that have something cached
        self._crowded = False  # some replies had to wait, and none has ended since
        self._warned = False

    def fill(self) -> None:
        """Gives each active reply room for its last token, and then admits those that wait."""
        if self._used() + len(self.active) > self._limit:
            self._relieve()
        for generation in self.active:
            generation.catch_up()
        headroom = sum(generation.headroom for generation in self.active)
        while self.waiting and len(self.active) < self._parallel:
            generation = self.waiting[0]
            if not (generation.done or self._has_room(generation, headroom)):
                return
            self.waiting.popleft()
            if not generation.done:
                if generation.version not in self._versions:
                    self._versions.append(generation.version)
                self.active.append(generation)
                headroom += generation.headroom
                generation.catch_up()

    def drop_finished(self) -> None:
        self.active, self._crowded = [generation for generation in self.active if not generation.done], False

    def forget(self, version: Version) -> None:
        """Empties its cache. Its replies then read their tokens again."""
        for generation in self.active:
            if generation.version is version:
                generation.leave_cache()
        version.cache.shrink(0)

    def keep_only(self, versions: list[Version]) -> None:
        """Frees the caches of all other versions, once their replies have ended."""
        in_use = {*versions, *(generation.version for generation in [*self.active, *self.waiting])}
        for version in self._versions:
            if version not in in_use:
                version.cache.shrink(0)
        self._versions = [version for version in self._versions if version in in_use]

    def _used(self) -> int:
        return sum(len(version.cache) for version in self._versions)

    def _has_room(self, generation: Generation, headroom: int) -> bool:
        """Whether this reply can start. It evicts only if over half the cache is idle. A lone reply always starts."""
        version = generation.version

        def fits(limit: int) -> bool:
            new = generation.length - version.cache.held(generation.tokens)
            return self._used() + headroom + new + generation.headroom <= limit

        if not self.active:
            self._make_room_for_batch(version)
            if not fits(self.pool.size):
                self._evict(0, version)
            return True
        if self._crowded:
            return False
        if fits(self._limit):
            return True
        if 2 * (self._used() - sum(one.length for one in self.active)) > self._limit:
            self._evict(min(self.kept_tokens, self._used() - self._limit // 8), version)
        self._crowded = not fits(self._limit)
        return not self._crowded

    def _make_room_for_batch(self, version: Version) -> None:
        """If the next batch will not fit, evicts old prefixes, but keeps as much as the waiting prompts reuse."""
        batch = [one for one in list(self.waiting) if one.version is version][: self._parallel]
        prompts = {one.request.prompt.ids for one in batch}
        written = sum(one.headroom for one in batch)
        needed = written + sum(map(len, prompts))
        if self._used() + needed - sum(map(version.cache.held, prompts)) <= self._limit:
            return
        reused = self._held_for_waiting(version)
        spare = self._limit - needed
        self._evict(min(self.kept_tokens, max(reused, spare)), version)

    def _held_for_waiting(self, version: Version) -> int:
        prompts = {one.request.prompt.ids for one in list(self.waiting) if one.version is version}
        return sum(map(version.cache.held, prompts))

    def _relieve(self) -> None:
        """Frees a good part at once, since each eviction goes through the whole cache."""
        if not self.active or (len(self.active) == 1 and self._used() < self.pool.size):
            return
        self._evict(self.kept_tokens, self.active[0].version)
        while len(self.active) > 1 and self._used() + len(self.active) > RUNNING_SHARE * self._limit:
            for _ in range(max(1, len(self.active) // 8)):
                newest = self.active.pop()
                newest.leave_cache()
                self.waiting.appendleft(newest)
            self._crowded = True
            self._evict(self.kept_tokens, self.active[0].version)

    def _evict(self, tokens: int, favoured: Version) -> None:
        """Keeps what the active replies need, and up to `tokens` in all of what this version has used last."""
        held = self._held_for_waiting(favoured)
        for version in sorted(self._versions, key=lambda version: version is favoured):
            own = [one for one in self.active if one.version is version and one.cached]
            room = tokens - (self._used() - len(version.cache)) if version is favoured else 0
            for generation, cursor in zip(own, version.cache.shrink(room, [one.cursor for one in own]), strict=True):
                generation.cursor = cursor
        if held - self._held_for_waiting(favoured) > self._limit - self.kept_tokens and not self._warned:
            self._warned = True
            log.warning(
                "The conversations under way do not fit the prefix cache of %d tokens, so some are read again. "
                "Raise engine.cache_tokens, or lower env.parallel.",
                self._limit,
            )

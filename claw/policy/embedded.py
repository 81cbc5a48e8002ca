"""The embedded engine: it samples from the learner's own model, wearing copies of its adapter.

It has no thread of its own. One of the callers drives the batch for all of them, and when its own replies are done,
another takes over. The rest wait for their replies or for their turn.
"""

import random
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from claw.config.schema import Config, EmbeddedConfig
from claw.model.layers import Adapter, wearing
from claw.model.network import Network
from claw.policy.drawing import draw_tokens
from claw.policy.engine import BASE, Request, Token
from claw.records import Completion
from claw.services.placement import Placement


class Version:
    def __init__(self, number: int, network: Network, adapter: Adapter) -> None:
        self.number, self.network, self.adapter = number, network, adapter
        self.forget()

    def forget(self) -> None:
        self.cache = self.network.trunk.new_cache()


@dataclass
class Draft:
    """A reply being written. It has its own random stream, so its neighbours do not decide it."""

    request: Request
    version: Version
    stream: random.Random
    cursor: Any = None
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    done: bool = False
    error: BaseException | None = None

    def take(self, token: Token) -> None:
        self.ids.append(token.id)
        self.logprobs.append(token.logprob)
        enough = self.request.listener is not None and self.request.listener(token)
        self.done = bool(enough) or token.id in self.request.stop_ids or len(self.ids) == self.request.max_tokens


class EmbeddedEngine:
    constrains, keeps_versions, replicas = False, True, 1

    def __init__(self, config: Config, network: Network, placement: Placement | None = None) -> None:
        assert isinstance(config.engine, EmbeddedConfig)
        self._limits, self._network = config.engine, network
        self._served = Version(BASE, network.base, network.base_adapter)
        self._versions = {BASE: self._served}
        self._changed = threading.Condition()
        self._driven = False
        self._waiting: deque[Draft] = deque()
        self._active: list[Draft] = []

    def publish(self, version: int) -> None:
        self._versions[version] = Version(version, *self._network.snapshot())

    def serve(self, version: int) -> None:
        self._served = self._versions[version]
        self._versions = {BASE: self._versions[BASE], version: self._served}

    def forget(self) -> None:
        with self._changed:
            if not (self._driven or self._active):
                for version in self._versions.values():
                    version.forget()

    def close(self) -> None:
        self.forget()

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        drafts = [
            Draft(r, self._served if r.version is None else self._versions[r.version], random.Random(r.seed))
            for r in requests
        ]
        with self._changed:
            self._waiting += sorted(drafts, key=lambda draft: draft.request.prompt_ids)  # neighbours share prefixes
            self._changed.wait_for(lambda: _done(drafts) or not self._driven)
            if driving := not _done(drafts):
                self._driven = True
        if driving:
            self._drive(drafts)
        for draft in drafts:
            if draft.error:
                raise draft.error
        return [draft.request.completion(draft.ids, draft.logprobs, draft.version.number) for draft in drafts]

    @torch.inference_mode()
    def _drive(self, own: list[Draft]) -> None:
        while True:
            try:
                self._admit()
                for version in dict.fromkeys(draft.version for draft in self._active):
                    self._advance(version, [draft for draft in self._active if draft.version is version])
            except BaseException as error:
                for draft in (draft for draft in [*self._active, *own] if not draft.done):
                    draft.error, draft.done = error, True
                    draft.version.forget()  # it may be half written
            if any(draft.done for draft in [*self._active, *own]):
                with self._changed:
                    self._active = [draft for draft in self._active if not draft.done]
                    self._driven = not _done(own)
                    self._changed.notify_all()
                    if not self._driven:
                        return

    def _admit(self) -> None:
        """A finished reply frees its place at once. A full cache is emptied when its last reply ends."""
        while self._waiting and len(self._active) < self._limits.max_parallel_replies:
            version = self._waiting[0].version
            promised = sum(d.request.max_tokens - len(d.ids) for d in self._active if d.version is version)
            if len(version.cache) + promised >= self._limits.cache_tokens:
                if promised:
                    return
                version.forget()
            if not (draft := self._waiting.popleft()).done:
                self._active.append(draft)
                draft.cursor = version.cache.add(draft.request.prompt_ids)

    def _advance(self, version: Version, drafts: list[Draft]) -> None:
        with wearing(version.adapter):
            states = version.cache.states([draft.cursor for draft in drafts])
        alike = defaultdict(list)
        for row, draft in enumerate(drafts):
            alike[draft.request.temperature, draft.request.allowed].append(row)
        for (temperature, allowed), rows in alike.items():
            logprobs = version.network.logprobs(states[rows], temperature, allowed)
            tokens = draw_tokens(logprobs, [(drafts[row].request, drafts[row].stream.random()) for row in rows])
            for row, token in zip(rows, tokens, strict=True):
                drafts[row].take(token)
        for draft in drafts:
            if not draft.done:
                draft.cursor = version.cache.add(draft.ids[-1:], draft.cursor)


def _done(drafts: list[Draft]) -> bool:
    return all(draft.done for draft in drafts)

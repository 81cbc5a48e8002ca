"""The embedded engine: it samples from the learner's own model, over one prefix cache."""

import random
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from claw.config.schema import Config, EmbeddedConfig
from claw.model.network import Network
from claw.policy.engine import Request
from claw.records import Completion


@dataclass
class Draft:
    """A reply being written. It has its own random stream, so its neighbours do not decide it."""

    request: Request
    stream: random.Random
    cursor: Any = None
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def tokens_left(self) -> int:
        return 0 if self.ids and self.ids[-1] in self.request.stop_ids else self.request.max_tokens - len(self.ids)


class EmbeddedEngine:
    def __init__(self, config: Config, network: Network, folder: Path) -> None:
        assert isinstance(config.engine, EmbeddedConfig)
        self._limits, self._network = config.engine, network
        self.publish(0)

    def publish(self, version: int) -> None:
        self._version = version
        self.forget()

    def forget(self) -> None:
        self._cache = self._network.trunk.new_cache()

    def close(self) -> None:
        self.forget()

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        drafts = [Draft(request, random.Random(request.seed)) for request in requests]
        waiting = deque(sorted(drafts, key=lambda draft: draft.request.prompt_ids))  # neighbours share prefixes
        active: list[Draft] = []
        while waiting or active:
            self._admit(waiting, active)
            self._draw_next_tokens(active)
            active = [draft for draft in active if draft.tokens_left]
            for draft in active:
                draft.cursor = self._cache.add(draft.ids[-1:], draft.cursor)
        return [draft.request.completion(draft.ids, draft.logprobs, self._version) for draft in drafts]

    def _admit(self, waiting: deque[Draft], active: list[Draft]) -> None:
        """A finished reply frees its place at once. A full cache is emptied when its last reply ends."""
        if not active and len(self._cache) >= self._limits.cache_tokens:
            self.forget()
        while waiting and len(active) < self._limits.max_parallel_replies:
            if len(self._cache) + sum(draft.tokens_left for draft in active) >= self._limits.cache_tokens:
                return
            active.append(waiting.popleft())
            active[-1].cursor = self._cache.add(active[-1].request.prompt_ids)

    def _draw_next_tokens(self, active: list[Draft]) -> None:
        states = self._cache.states([draft.cursor for draft in active])
        alike = defaultdict(list)
        for row, draft in enumerate(active):
            alike[draft.request.temperature, draft.request.allowed].append(row)
        for (temperature, allowed), rows in alike.items():
            logprobs = self._network.logprobs(states[rows], temperature, allowed)
            if temperature == 0:
                columns = logprobs.argmax(1, keepdim=True)
            else:
                columns = draw(logprobs, [active[row].stream.random() for row in rows])
            drawn = zip(rows, columns[:, 0].tolist(), logprobs.gather(1, columns)[:, 0].tolist(), strict=True)
            for row, column, logprob in drawn:
                active[row].ids.append(allowed[column] if allowed else column)
                active[row].logprobs.append(logprob)


def draw(logprobs: Tensor, uniforms: list[float]) -> Tensor:
    """[rows, 1] columns, by inverting each row's cumulative distribution. In fp32 the sum would lose rare tokens."""
    cumulative = logprobs.exp().cumsum(1, dtype=torch.float64)
    points = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points, right=True).clamp(max=logprobs.shape[1] - 1)

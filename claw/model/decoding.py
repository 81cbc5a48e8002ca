"""Attention for decoding, where each pass adds one token to each of the same sequences.

The prefix cache keeps nodes in the order that they came, so one sequence's keys lie scattered among the others'.
They are gathered once for many passes: the widely shared ones into one block, and the rest into a row a sequence.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from claw.model.attention import AttentionOptions, KeyValueStore, attention_weights
from claw.model.transfer import on_device
from claw.model.tree import TokenTree

PASSES = 64  # that the rows have room for
SHARED_BY = 1 / 8  # of the sequences. Every query is scored against a shared key, which is cheaper than reading copies
ROW_TOKENS = 256  # a row may always be this long


@dataclass
class Gathered:
    """One layer's keys or values."""

    shared: Tensor  # [kv_heads, shared nodes, head_dim]
    own: Tensor  # [kv_heads * sequences, row length + PASSES, head_dim]


class DecodeAttention:
    """Attention for the new `nodes`, and after each `advance`, for a child of each sequence that goes on."""

    def __init__(self, tree: TokenTree, nodes: range) -> None:
        self._nodes, self._passes = nodes, 1
        paths = [tree.ancestors(node) for node in nodes]
        rows = _own_nodes(paths)
        self._length = length = max(map(len, rows))
        above = [path[: len(path) - len(row)] for path, row in zip(paths, rows, strict=True)]
        places = {node: place for place, node in enumerate(sorted({node for path in above for node in path}))}
        self._shared = torch.tensor(list(places), dtype=torch.long)
        # Rows are padded on the left, so that all grow at the same place. Node 0 fills the space.
        self._own = torch.tensor([[0] * (length - len(row)) + row + [0] * PASSES for row in rows])
        # How many tokens each key lies before the first query. One that is not an ancestor is infinitely far.
        self._distances = torch.full((len(nodes), len(places) + length + PASSES), torch.inf)
        for distances, path, row in zip(self._distances, above, rows, strict=True):
            distances[[places[node] for node in path]] = torch.arange(len(path) + len(row), len(row), -1.0)
            distances[len(places) + length - len(row) :] = torch.arange(len(row), -PASSES, -1.0)
        self._masks: dict[tuple[int, int | None], Tensor] = {}
        self._layers: dict[int, tuple[Gathered, Gathered]] = {}

    def advance(self, tree: TokenTree, nodes: range) -> bool:
        """Returns False if the rows are full, or these nodes do not each continue another of the sequences."""
        parents = list(tree.parents[nodes.start : nodes.stop])
        if self._passes == PASSES or len(set(parents).intersection(self._nodes)) < len(nodes):
            return False
        if parents != list(self._nodes):
            self._keep(on_device([parent - self._nodes.start for parent in parents], self._distances.device))
        self._nodes, self._passes, self._masks = nodes, self._passes + 1, {}
        return True

    def attend(
        self, kv_store: KeyValueStore, layer: int, query: Tensor, key: Tensor, value: Tensor, settings: AttentionOptions
    ) -> Tensor:
        stores = kv_store(layer, key, value)
        if layer not in self._layers:
            # Scores need fp32: Qwen2's reach 65,000, where bf16 counts in steps of 512.
            self._layers[layer] = self._gather(stores[0][0], torch.float32), self._gather(stores[1][0], value.dtype)
        keys, values = self._layers[layer]
        (_, heads, count, width), kv_heads, end = query.shape, key.shape[1], self._length + self._passes
        sharing = heads // kv_heads
        keys.own[:, end - 1] = key.reshape(kv_heads * count, -1)
        values.own[:, end - 1] = value.reshape(kv_heads * count, -1)

        rows = query.float().reshape(kv_heads, sharing, count, width).transpose(1, 2).reshape(kv_heads, -1, width)
        own_scores = rows.reshape(-1, sharing, width).bmm(keys.own[:, :end].mT)
        scores = torch.cat([rows.bmm(keys.shared.mT), own_scores.view(kv_heads, -1, end)], 2)
        weights = attention_weights(scores, self._mask(sharing, settings.window, rows), width, settings).to(value)
        shared, own = weights.split_with_sizes([len(self._shared), end], 2)
        attended = own.reshape(-1, sharing, end).bmm(values.own[:, :end]).view(kv_heads, count * sharing, -1)
        attended.baddbmm_(shared, values.shared)
        return attended.view(kv_heads, count, -1).transpose(0, 1).reshape(1, count, heads, -1)

    def _keep(self, rows: Tensor) -> None:
        """Drops the sequences that have ended."""
        self._distances = self._distances[rows]
        for gathered in chain(*self._layers.values()):
            gathered.own = gathered.own.unflatten(0, (-1, len(self._nodes))).index_select(1, rows).flatten(0, 1)

    def _gather(self, store: Tensor, dtype: torch.dtype) -> Gathered:
        self._shared, self._own = (on_device(index, store.device) for index in (self._shared, self._own))
        own = store.index_select(1, self._own.flatten()).view(-1, self._own.shape[1], store.shape[2])
        return Gathered(store.index_select(1, self._shared).to(dtype), own.to(dtype))

    def _mask(self, sharing: int, window: int | None, like: Tensor) -> Tensor:
        if (sharing, window) not in self._masks:
            self._distances = on_device(self._distances, like.device)
            distances = self._distances[:, : len(self._shared) + self._length + self._passes] + (self._passes - 1)
            mask = like.new_zeros(distances.shape).masked_fill_(distances >= (window or torch.inf), -torch.inf)
            self._masks[sharing, window] = mask.repeat_interleave(sharing, 0)
        return self._masks[sharing, window]


def _own_nodes(paths: Sequence[list[int]]) -> list[list[int]]:
    """The end of each path that goes into its own row. One long path must not make every row that long."""
    counts = Counter(node for path in paths for node in path)
    many, longest = max(2, SHARED_BY * len(paths)), max(ROW_TOKENS, 2 * len(counts) // len(paths))
    return [[node for node in path[-longest:] if counts[node] < many] for path in paths]

"""The keys, values and hidden states of a growing token tree."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from claw.model.attention import Attention, TreeAttention
from claw.model.decoding import DecodeAttention
from claw.model.native.layer import CacheAttention, LayerParts
from claw.model.transfer import on_device, take
from claw.model.tree import ROOT, TokenTree

# (the tree, the nodes to compute, their attention) -> [nodes, hidden]
Forward = Callable[[TokenTree, range, Attention], Tensor]


class PrefixCache:
    """A `Cache` whose cursor is a node. Nodes are computed when they are first needed."""

    keeps_prefixes = True

    def __init__(self, forward: Forward, chunk_tokens: int, native: bool) -> None:
        self.tree = TokenTree()
        self._forward = forward
        self._chunk_tokens, self._native = chunk_tokens, native
        self._computed = 0
        self._stores: dict[object, Tensor] = {}
        self._described: dict[LayerParts, object] = {}  # for the native kernels
        self._ends: dict[int, None] = {}  # of the sequences, the least recently used first
        self._decoding: DecodeAttention | None = None

    def __len__(self) -> int:
        return len(self.tree)

    def add(self, ids: Sequence[int], after: int | None = None) -> int:
        end = self.tree.add(ids, ROOT if after is None else after)[-1]
        for node in (after, end):
            self._ends.pop(ROOT if node is None else node, None)
        self._ends[end] = None
        return end

    def held(self, ids: Sequence[int]) -> int:
        return self.tree.known(ids)

    def states(self, cursors: Sequence[int]) -> Tensor:
        self._compute_pending()
        return take(self._stores["states"], cursors)

    def keys_and_values(self, layer: int, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the keys and values of nodes that `states` has already computed."""
        return self._stores["keys", layer].index_select(2, nodes), self._stores["values", layer].index_select(2, nodes)

    def shrink(self, tokens: int) -> None:
        kept = {ROOT}
        for node in reversed(self._ends):
            path = []
            while node not in kept:
                path.append(node)
                node = self.tree.parents[node]
            kept.update(path[max(0, len(kept) - 1 + len(path) - tokens) :])  # its start, if not all of it fits
            if len(kept) > tokens:
                break
        old, nodes = self.tree, [node for node in sorted(kept) if 0 <= node < self._computed]
        self.tree, numbers = TokenTree(), {ROOT: ROOT}
        for node in nodes:
            (numbers[node],) = self.tree.add([old.tokens[node]], numbers[old.parents[node]])
        self._ends = {numbers[node]: None for node in self._ends if node in numbers}
        self._computed, self._decoding = len(nodes), None
        index = torch.tensor(nodes, dtype=torch.long)
        for store in self._stores.values():
            store[..., : len(nodes), :] = store.index_select(-2, on_device(index, store.device))

    @torch.no_grad()
    def _compute_pending(self) -> None:
        while self._computed < len(self.tree):
            nodes = range(self._computed, min(self._computed + self._chunk_tokens, len(self.tree)))
            self._append("states", self._forward(self.tree, nodes, self._attention(nodes)))
            self._computed = nodes.stop

    def _attention(self, nodes: range) -> Attention:
        if self._native:
            return CacheAttention(
                (self.tree.parents, self.tree.depths, nodes), self._store_kv, self._stores, self._described
            )
        if self._decoding is None or not self._decoding.advance(self.tree, nodes):
            self._decoding = None  # frees its copies first
            if all(0 <= self.tree.parents[node] < nodes.start for node in nodes):
                self._decoding = DecodeAttention(self.tree, nodes)
        if self._decoding:
            return partial(self._decoding.attend, self._store_kv)
        return TreeAttention(self.tree.parents, self.tree.depths, nodes, self._store_kv)

    def _store_kv(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return self._append(("keys", layer), key), self._append(("values", layer), value)

    def _append(self, name: object, new: Tensor) -> Tensor:
        """Writes [..., nodes, width] after the nodes already computed, and enlarges the store when it is full."""
        start, stop = self._computed, self._computed + new.shape[-2]
        store = self._stores.get(name)
        if store is None or store.shape[-2] < stop:
            grown = new.new_empty(*new.shape[:-2], max(start * 3 // 2, len(self.tree)), new.shape[-1])
            if store is not None:
                grown[..., :start, :] = store[..., :start, :]
            store = self._stores[name] = grown
        store.narrow(-2, start, stop - start).copy_(new)
        return store

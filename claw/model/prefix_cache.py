"""Keys and values for a growing token tree: the sampler's cache, shared by all its replies."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from claw.model.attention import TreeAttention
from claw.model.tree import ROOT, TokenTree

# (the tree, the nodes to compute, their attention) -> [nodes, hidden]
Forward = Callable[[TokenTree, range, TreeAttention], Tensor]


class PrefixCache:
    """A cursor is a node. Nodes are computed when first asked for, and written in place."""

    def __init__(self, forward: Forward, chunk_tokens: int) -> None:
        self.tree = TokenTree()
        self._forward = forward
        self._chunk_tokens = chunk_tokens
        self._computed = 0
        self._stores: dict[object, Tensor] = {}

    def __len__(self) -> int:
        return len(self.tree)

    def add(self, ids: Sequence[int], after: int | None = None) -> int:
        return self.tree.add(ids, ROOT if after is None else after)[-1]

    def states(self, cursors: Sequence[int]) -> Tensor:
        self._catch_up()
        return self._stores["states"][list(cursors)]

    def keys_and_values(self, layer: int, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Of nodes whose states have been read."""
        return self._stores["keys", layer].index_select(2, nodes), self._stores["values", layer].index_select(2, nodes)

    @torch.no_grad()
    def _catch_up(self) -> None:
        while self._computed < len(self.tree):
            nodes = range(self._computed, min(self._computed + self._chunk_tokens, len(self.tree)))
            attention = TreeAttention(self.tree.parents, self.tree.depths, nodes, self._remember)
            self._append("states", self._forward(self.tree, nodes, attention))
            self._computed = nodes.stop

    def _remember(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return self._append(("keys", layer), key), self._append(("values", layer), value)

    def _append(self, name: object, new: Tensor) -> Tensor:
        """Writes [..., nodes, width] after the nodes already computed, doubling the store when it is full."""
        start, stop = self._computed, self._computed + new.shape[-2]
        store = self._stores.get(name)
        if store is None or store.shape[-2] < stop:
            grown = new.new_empty(*new.shape[:-2], max(2 * start, len(self.tree)), new.shape[-1])
            if store is not None:
                grown[..., :start, :] = store[..., :start, :]
            store = self._stores[name] = grown
        store[..., start:stop, :] = new
        return store

"""Runs a model over a token tree, a chunk at a time, with exact gradients.

The tree is numbered depth first, so all that a chunk needs from earlier chunks lies on one path: the
ancestors of its first node. Their keys and values come from a pass without gradients. Chunks run last
to first, and each hands the gradient of that path to the chunk before it. Only one chunk's activations
are ever held, however long a prompt or large a step is.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from claw.model.attention import TreeAttention
from claw.model.head import Head
from claw.model.runner import Span, Visitor
from claw.model.tree import ROOT, TokenTree

# (the tree, the nodes to compute, their attention) -> [nodes, hidden]
Forward = Callable[[TokenTree, range, TreeAttention], Tensor]


class PrefixCache:
    """The sampler's KV cache over a growing token tree. A cursor is a node, and is computed when first needed."""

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
        self._compute_pending()
        return self._stores["states"][list(cursors)]

    def keys_and_values(self, layer: int, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the keys and values of nodes that `states` has already computed."""
        return self._stores["keys", layer].index_select(2, nodes), self._stores["values", layer].index_select(2, nodes)

    @torch.no_grad()
    def _compute_pending(self) -> None:
        while self._computed < len(self.tree):
            nodes = range(self._computed, min(self._computed + self._chunk_tokens, len(self.tree)))
            attention = TreeAttention(self.tree.parents, self.tree.depths, nodes, self._store_kv)
            self._append("states", self._forward(self.tree, nodes, attention))
            self._computed = nodes.stop

    def _store_kv(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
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


class TreeRunner:
    """A `ModelRunner` that packs sequences into a token tree, so that a shared prefix is computed once."""

    def __init__(self, model: Any, head: Head, chunk_tokens: int) -> None:
        self._decoder, self._device = model.base_model, model.device
        self.logits, self.chunk_tokens = head, chunk_tokens

    def new_cache(self) -> PrefixCache:
        return PrefixCache(self._forward, self.chunk_tokens)

    def run(self, spans: Sequence[Span], visit: Visitor) -> int:
        tree, targets = build_tree(spans)
        paths = self.new_cache()
        later: Chunk | None = None
        for nodes in reversed(cut_chunks(tree.depths, self.chunk_tokens)):
            wanted = targets[bisect_left(targets, (nodes.start, 0)) : bisect_left(targets, (nodes.stop, 0))]
            if not wanted and not torch.is_grad_enabled():
                continue
            if len(paths) > max(tree.depths) + 4 * self.chunk_tokens:
                paths = self.new_cache()  # the old one is full of finished branches
            chunk = Chunk(tree, nodes, paths, self._device)
            states = self._forward(tree, nodes, chunk.attention())[[node - nodes.start for node, _ in wanted]]
            gradient = visit([index for _, index in wanted], states.detach()) if wanted else None
            if torch.is_grad_enabled():
                chunk.backward(states, gradient, later)
            later = chunk
        return len(tree)

    def _forward(self, tree: TokenTree, nodes: range, attention: TreeAttention) -> Tensor:
        ids = torch.tensor([tree.tokens[nodes.start : nodes.stop]], device=self._device)
        positions = torch.tensor([tree.depths[nodes.start : nodes.stop]], device=self._device)
        return self._decoder(input_ids=ids, position_ids=positions, use_cache=False, tree=attention)[0][0]


class Chunk:
    """Consecutive nodes and their ancestors, as a small tree of their own: first the ancestors, then the nodes."""

    def __init__(self, tree: TokenTree, nodes: range, paths: PrefixCache, device: torch.device) -> None:
        self.path = tree.ancestors(nodes.start)
        self._tree, self._paths = tree, paths
        self._places = {node: place for place, node in enumerate([*self.path, *nodes])}
        cached = paths.tree.add([tree.tokens[node] for node in self.path])
        if cached:
            paths.states(cached[-1:])
        self._cached = torch.tensor(cached, dtype=torch.long, device=device)
        self._path_kv: list[Tensor] = []  # the path's keys and values, layer by layer
        self._all_kv: list[Tensor] = []  # the same, followed by this chunk's own

    def attention(self) -> TreeAttention:
        parents = [self._places.get(self._tree.parents[node], ROOT) for node in self._places]
        depths = [self._tree.depths[node] for node in self._places]
        return TreeAttention(parents, depths, range(len(self.path), len(parents)), self._store_kv)

    def _store_kv(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if self.path:
            above = [tensor.requires_grad_() for tensor in self._paths.keys_and_values(layer, self._cached)]
            key, value = torch.cat([above[0], key], 2), torch.cat([above[1], value], 2)
            self._path_kv += above
        self._all_kv += key, value
        return key, value

    def backward(self, states: Tensor, gradient: Tensor | None, later: "Chunk | None") -> None:
        """Backpropagates this chunk's loss, and the gradients that the `later` chunk computed for its ancestors."""
        roots = [] if gradient is None else [(states, gradient)]
        if later is not None and later.path:
            places = torch.tensor([self._places[node] for node in later.path], device=self._cached.device)
            for joined, grad in zip(self._all_kv, later.path_grads, strict=True):
                if joined.requires_grad and grad is not None:
                    roots.append((joined.index_select(2, places), grad))
        torch.autograd.backward([output for output, _ in roots], [grad for _, grad in roots])
        self.path_grads: list[Tensor | None] = [tensor.grad for tensor in self._path_kv]
        self._path_kv, self._all_kv = [], []


def build_tree(spans: Sequence[Span]) -> tuple[TokenTree, list[tuple[int, int]]]:
    """Returns the spans' depth-first tree, and sorted (node, wanted position) pairs. Replies can share a node."""
    tree, targets = TokenTree(), []
    offsets = accumulate((span.wanted for span in spans), initial=0)
    for span, offset in sorted(zip(spans, offsets, strict=False)):
        targets += [(node, offset + index) for index, node in enumerate(tree.add(span.ids)[-span.wanted :])]
    return tree, sorted(targets)


def cut_chunks(depths: Sequence[int], at_most: int) -> list[range]:
    """Cuts the nodes into chunks, preferably where a shallow branch begins, since ancestors are computed twice."""
    cuts = [0]
    while (limit := cuts[-1] + at_most) < len(depths):
        branches = (node for node in range(limit, limit - at_most // 2, -1) if depths[node] <= depths[node - 1])
        cuts.append(min(branches, key=depths.__getitem__, default=limit))
    return [range(start, stop) for start, stop in pairwise([*cuts, len(depths)]) if stop]

"""Runs a model over a token tree, a chunk at a time, with exact gradients.

The tree is numbered depth first, so all that a chunk needs from earlier chunks lies on one path: the
ancestors of its first node. Their keys and values come from a pass without gradients. Chunks run last
to first, and each hands the gradient of that path to the chunk before it. Only one chunk's activations
are ever held, however long a prompt or large a step is.
"""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from claw.model.attention import Attention, TreeAttention
from claw.model.head import Head
from claw.model.native import library
from claw.model.native.attention import NativeAttention
from claw.model.picture_encoder import PictureEncoder
from claw.model.prefix_cache import PrefixCache
from claw.model.runner import Span, Visitor
from claw.model.transfer import on_device, take
from claw.model.tree import ROOT, TokenTree


class TreeRunner:
    """A `ModelRunner` that packs sequences into a token tree, so that a shared prefix is computed once."""

    def __init__(self, model: Any, head: Head, chunk_tokens: int, pictures: PictureEncoder | None = None) -> None:
        self._decoder = model.get_decoder() if pictures else model.base_model
        self._device, self._pictures = model.device, pictures
        self._native = library.serves(model.device, model.dtype)
        self.logits, self.chunk_tokens = head, chunk_tokens

    def new_cache(self) -> PrefixCache:
        return PrefixCache(self._forward, self.chunk_tokens, self._native)

    def run(self, spans: Sequence[Span], visit: Visitor) -> int:
        tree, targets = build_tree(spans)
        paths, most_cached = self.new_cache(), max(tree.depths, default=0) + 4 * self.chunk_tokens
        later: Chunk | None = None
        for nodes in reversed(cut_chunks(tree.depths, self.chunk_tokens)):
            wanted = targets[bisect_left(targets, (nodes.start, 0)) : bisect_left(targets, (nodes.stop, 0))]
            if not wanted and not torch.is_grad_enabled():
                continue
            if len(paths) > most_cached:
                paths = self.new_cache()  # the old one is full of finished branches
            chunk = Chunk(tree, nodes, paths, self._device)
            attention = chunk.attention(self._native)
            states = take(self._forward(tree, nodes, attention), [node - nodes.start for node, _ in wanted])
            gradient = visit([index for _, index in wanted], states.detach()) if wanted else None
            if torch.is_grad_enabled():
                chunk.backward(states, gradient, later)
                later = chunk
        return len(tree)

    def _forward(self, tree: TokenTree, nodes: range, attention: Attention) -> Tensor:
        if self._pictures:
            inputs = self._pictures.inputs(self._decoder, tree, nodes)
        else:
            ids = on_device(tree.tokens[nodes.start : nodes.stop], self._device)[None]
            positions = on_device(tree.depths[nodes.start : nodes.stop], self._device)[None]
            inputs = {"input_ids": ids, "position_ids": positions}
        # Without a mask, transformers reads the positions back from the device to look for packed sequences.
        mask = torch.ones(1, len(nodes), dtype=torch.long, device=self._device)
        return self._decoder(**inputs, attention_mask=mask, use_cache=False, tree=attention)[0][0]


class Chunk:
    """Consecutive nodes and their ancestors, as a small tree of their own: first the ancestors, then the nodes."""

    def __init__(self, tree: TokenTree, nodes: range, paths: PrefixCache, device: torch.device) -> None:
        self.path = tree.ancestors(nodes.start)
        self._tree, self._paths = tree, paths
        self._places = {node: place for place, node in enumerate([*self.path, *nodes])}
        cached = paths.tree.add([tree.tokens[node] for node in self.path])
        if cached:
            paths.states(cached[-1:])
        self._cached = on_device(cached, device)
        self._path_kv: list[Tensor] = []  # the path's keys and values, layer by layer
        self._all_kv: list[Tensor] = []  # the same, followed by this chunk's own

    def attention(self, native: bool) -> Attention:
        parents = array("q", [self._places.get(self._tree.parents[node], ROOT) for node in self._places])
        depths = array("q", [self._tree.depths[node] for node in self._places])
        kind = NativeAttention if native else TreeAttention
        return kind(parents, depths, range(len(self.path), len(parents)), self._store_kv)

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
            places = on_device([self._places[node] for node in later.path], self._cached.device)
            for joined, grad in zip(self._all_kv, later.path_grads, strict=True):
                if joined.requires_grad and grad is not None:
                    roots.append((joined.index_select(2, places), grad))
        torch.autograd.backward([output for output, _ in roots], [grad for _, grad in roots])
        self.path_grads: list[Tensor | None] = [tensor.grad for tensor in self._path_kv]
        self._path_kv, self._all_kv = [], []
        del self._paths  # the next chunk keeps this one, and may have replaced the cache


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

"""Attention over a token tree, plugged into stock transformers models.

The nodes to compute are cut into blocks, and a block reads only the keys of its own ancestors.
That skips the tree's empty blocks with plain `scaled_dot_product_attention`, on any device.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from claw.model.tree import ROOT

IMPLEMENTATION = "claw_tree"

# What one more attention call costs, and what gathering one key costs, in masked query-key pairs.
CALL_COST = {"cpu": 8_192, "cuda": 2_000_000}
GATHER_COST = 16

# (layer, the new nodes' keys, their values) -> the keys and values of all nodes; each [1, kv_heads, nodes, head_dim]
KeyValueStore = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class AttentionOptions:
    """A layer's settings for turning queries and keys into attention weights."""

    scale: float | None
    window: int | None  # sliding window: a token sees this many tokens, itself included
    cap: float | None  # soft cap on the scores, as in Gemma 2
    sinks: Tensor | None  # [heads] attention sinks, which take weight but add no value, as in gpt-oss


@dataclass
class Block:
    """The keys that a run of queries reads, and the mask over them."""

    keys: slice | Tensor
    mask: Tensor  # [queries, keys], 0 or -inf

    def select(self, stored: Tensor) -> Tensor:
        return stored[:, :, self.keys] if isinstance(self.keys, slice) else stored.index_select(2, self.keys)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, settings: AttentionOptions) -> Tensor:
        inputs = queries, self.select(keys), self.select(values), self.mask
        if settings.cap is None and settings.sinks is None:
            return scaled_dot_product_attention(*inputs, scale=settings.scale)
        # Checkpointed, or every layer would keep its score matrix for the backward pass.
        return checkpoint(_eager_attention, *inputs, settings, use_reentrant=False)


class TreeAttention:
    """Attention for one forward pass over consecutive `nodes` of the tree that `parents` and `depths` describe."""

    def __init__(self, parents: Sequence[int], depths: Sequence[int], nodes: range, kv_store: KeyValueStore) -> None:
        self._tree = parents, depths
        self._nodes = nodes
        self._kv_store = kv_store
        self._plans: dict[tuple[int, int | None], list[Block]] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, settings: AttentionOptions) -> Tensor:
        _, heads, count, _ = query.shape
        kv_heads = key.shape[1]
        sharing = heads // kv_heads
        if (kind := (sharing, settings.window)) not in self._plans:
            self._plans[kind] = list(self._plan(sharing, settings.window, query))
        blocks, (keys, values) = self._plans[kind], self._kv_store(layer, key, value)
        # Heads that share a key head become extra query rows, so keys are never repeated.
        rows = query.unflatten(1, (kv_heads, sharing)).transpose(2, 3).flatten(2, 3)
        split = rows.split([len(block.mask) for block in blocks], 2)
        parts = [block.attend(part, keys, values, settings) for block, part in zip(blocks, split, strict=True)]
        attended = parts[0] if len(parts) == 1 else torch.cat(parts, 2)
        return attended.unflatten(2, (count, sharing)).transpose(1, 2).reshape(1, count, heads, -1)

    def _plan(self, sharing: int, window: int | None, like: Tensor) -> Iterator[Block]:
        parents, depths = self._tree
        call_cost = CALL_COST.get(like.device.type, CALL_COST["cpu"])
        for queries, keys in cut_blocks(parents, depths, self._nodes, call_cost):
            visible, index = ancestry(parents, queries, keys), torch.tensor(keys)
            if window:
                key_depths = torch.tensor([depths[key] for key in keys])
                visible &= key_depths[-len(queries) :, None] - key_depths < window
                visible, index = visible[:, (seen := visible.any(0))], index[seen]
            first, span = int(index[0]), keys[-1] + 1 - int(index[0])
            selection: slice | Tensor = index.to(like.device)
            if (span - len(index)) * len(queries) <= GATHER_COST * len(index):
                selection = slice(first, first + span)
                visible = visible.new_zeros(len(queries), span).index_copy_(1, index - first, visible)
            mask = like.new_zeros(visible.shape).masked_fill_(~visible.to(like.device), -torch.inf)
            yield Block(selection, _aligned(mask.repeat_interleave(sharing, 0)))


def _eager_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, settings: AttentionOptions) -> Tensor:
    """Plain attention, for soft caps and sinks. The queries are [1, kv_heads, nodes * sharing, head_dim]."""
    scores = queries @ keys.mT * (settings.scale or queries.shape[-1] ** -0.5)
    scores = (scores if settings.cap is None else (scores / settings.cap).tanh() * settings.cap) + mask
    if settings.sinks is not None:
        sinks = settings.sinks.view(1, keys.shape[1], -1, 1)
        scores = torch.cat([scores, sinks.repeat(1, 1, len(mask) // sinks.shape[2], 1)], -1)
    return scores.float().softmax(-1)[..., : keys.shape[2]].to(values.dtype) @ values


def _aligned(mask: Tensor) -> Tensor:
    """Aligns the mask's rows once. Otherwise CUDA's kernel pads a copy per layer, and keeps all for backward."""
    width = mask.shape[1]
    return pad(mask, (0, -width % 16))[:, :width] if mask.is_cuda else mask


def cut_blocks(
    parents: Sequence[int], depths: Sequence[int], nodes: range, call_cost: int
) -> Iterator[tuple[range, list[int]]]:
    """Yields runs of queries with the keys they need. A run ends when its masked pairs cost more than a new call."""
    start, needed_pairs = nodes.start, 0
    keys: set[int] = set()
    for query in nodes:
        node = query
        while node != ROOT and node not in keys:
            keys.add(node)
            node = parents[node]
        needed_pairs += depths[query] + 1
        masked_pairs = (query + 1 - start) * len(keys) - needed_pairs
        if masked_pairs > call_cost + GATHER_COST * len(keys) or query == nodes[-1]:
            yield range(start, query + 1), sorted(keys)
            start, needed_pairs, keys = query + 1, 0, set()


def ancestry(parents: Sequence[int], queries: range, keys: list[int]) -> Tensor:
    """[queries, keys]: is the key the query or an ancestor of it? The sorted keys end with the queries."""
    sizes = dict.fromkeys([*keys, ROOT], 1)
    for key in reversed(keys):
        sizes[parents[key]] += sizes[key]
    # Numbered depth first, a subtree is an interval.
    numbers, free = [], {ROOT: 0}
    for key in keys:
        numbers.append(free[parents[key]])
        free[parents[key]] += sizes[key]
        free[key] = numbers[-1] + 1
    first = torch.tensor(numbers)
    asking = first[-len(queries) :, None]
    return (first <= asking) & (asking < first + torch.tensor([sizes[key] for key in keys]))


def _tree_attention_forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, window: int | None, *, tree: TreeAttention, **options: Any
) -> tuple[Tensor, None]:
    settings = AttentionOptions(options.get("scaling"), window, options.get("softcap"), options.get("s_aux"))
    return tree(module.layer_idx, query, key, value, settings), None


def _window(local_size: int | None = None, **_: Any) -> int | None:
    """Returns the window size in place of a mask. The model passes each layer its own, so claw need not know which."""
    return local_size


AttentionInterface.register(IMPLEMENTATION, _tree_attention_forward)
AttentionMaskInterface.register(IMPLEMENTATION, _window)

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
from transformers import AttentionInterface

from claw.model.tree import ROOT

IMPLEMENTATION = "claw_tree"

# What one more attention call costs, and what gathering one key costs, in masked query-key pairs.
CALL_COST = {"cpu": 8_192, "cuda": 2_000_000}
GATHER_COST = 16

# (layer, the new nodes' keys, their values) -> the keys and values of all nodes; each [1, kv_heads, nodes, head_dim]
Memory = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass
class Block:
    keys: slice | Tensor
    mask: Tensor  # [queries, keys], 0 or -inf

    def select(self, stored: Tensor) -> Tensor:
        return stored[:, :, self.keys] if isinstance(self.keys, slice) else stored.index_select(2, self.keys)


class TreeAttention:
    """One forward pass over the consecutive `nodes` of the tree that `parents` and `depths` describe."""

    def __init__(self, parents: Sequence[int], depths: Sequence[int], nodes: range, memory: Memory) -> None:
        self._tree = parents, depths
        self._nodes = nodes
        self._memory = memory
        self._blocks: list[Block] = []

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        _, heads, count, _ = query.shape
        kv_heads = key.shape[1]
        sharing = heads // kv_heads
        self._blocks = self._blocks or self._plan(sharing, query)
        keys, values = self._memory(layer, key, value)
        # Heads that share a key head become extra query rows, so keys are never repeated.
        rows = query.unflatten(1, (kv_heads, sharing)).transpose(2, 3).flatten(2, 3)
        parts = [
            scaled_dot_product_attention(part, block.select(keys), block.select(values), block.mask, scale=scale)
            for block, part in zip(self._blocks, rows.split([len(b.mask) for b in self._blocks], 2), strict=True)
        ]
        attended = parts[0] if len(parts) == 1 else torch.cat(parts, 2)
        return attended.unflatten(2, (count, sharing)).transpose(1, 2).reshape(1, count, heads, -1)

    def _plan(self, sharing: int, like: Tensor) -> list[Block]:
        parents, depths = self._tree
        blocks = []
        for queries, keys in cut_blocks(
            parents, depths, self._nodes, CALL_COST.get(like.device.type, CALL_COST["cpu"])
        ):
            mask = like.new_zeros(len(queries), len(keys))
            mask.masked_fill_(~ancestry(parents, queries, keys).to(like.device), -torch.inf)
            index = torch.tensor(keys, device=like.device)
            span = keys[-1] + 1 - keys[0]
            selection: slice | Tensor = index
            if (span - len(keys)) * len(queries) <= GATHER_COST * len(keys):
                selection = slice(keys[0], keys[-1] + 1)
                mask = like.new_full((len(queries), span), -torch.inf).index_copy_(1, index - keys[0], mask)
            blocks.append(Block(selection, _aligned(mask.repeat_interleave(sharing, 0))))
        return blocks


def _aligned(mask: Tensor) -> Tensor:
    """CUDA's kernel would pad a copy of it in every layer, and keep them all for the backward pass."""
    width = mask.shape[1]
    return pad(mask, (0, -width % 16))[:, :width] if mask.is_cuda else mask


def cut_blocks(
    parents: Sequence[int], depths: Sequence[int], nodes: range, call_cost: int
) -> Iterator[tuple[range, list[int]]]:
    """Runs of queries with the keys that they need. A run ends when its masked pairs outweigh a new call."""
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


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, tree: TreeAttention, **options: Any
) -> tuple[Tensor, None]:
    return tree(module.layer_idx, query, key, value, options.get("scaling")), None


AttentionInterface.register(IMPLEMENTATION, _attend)

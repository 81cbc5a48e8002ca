"""Attention for decoding, where each pass adds one token to each of the same sequences.

A pass gets its keys as two tables of slots: the widely shared ones, which are read once for all sequences, and a row
of the rest for each sequence. The tables are padded to a few sizes, so that one pass has the shapes of the next.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain

import numpy
import torch
from torch import Tensor

from claw.config.device import kind_of
from claw.model.decoding.pool import Pool
from claw.model.forward.attention import AttentionOptions, attention_weights
from claw.model.forward.tree import TokenTree
from claw.model.hardware.transfer import on_device

SHARED_BY = 1 / 8  # of the sequences. Every query is scored against a shared key, which is cheaper than reading copies
ROW_TOKENS = 256  # a row may always be this long
UNSEEN = -(2**30)  # as the depth of a key that is padding, or no ancestor


class DecodingTables:
    """The keys that the new `nodes` see, and after each `advance`, those that their children see."""

    def __init__(self, tree: TokenTree, slots: Sequence[int], nodes: range, device: torch.device) -> None:
        self._kind, self._device, self._nodes = kind_of(device), device, nodes
        self._first_rows = len(nodes)
        paths = [[*tree.ancestors(node), node] for node in nodes]
        rows = _own_nodes(paths)
        above = [path[: len(path) - len(row)] for path, row in zip(paths, rows, strict=True)]
        places = {node: place for place, node in enumerate(sorted(set(chain(*above))))}

        # Padding names a slot that has been written, since even a masked key must be finite.
        shared = numpy.full(self._kind.decoding_keys.above(len(places)), slots[paths[0][0]])
        shared[: len(places)] = [slots[node] for node in places]
        depths = numpy.full((len(nodes), len(shared)), UNSEEN, numpy.int32)
        for seen, path in zip(depths, above, strict=True):
            seen[[places[node] for node in path]] = range(len(path))
        self._shared, self._shared_depths = (on_device(torch.from_numpy(one), device) for one in (shared, depths))

        self._starts, self._lengths = (numpy.array(list(map(len, some))) for some in (above, rows))
        self._own = numpy.empty((len(nodes), self._kind.decoding_keys.above(int(self._lengths.max()))), numpy.int64)
        for own, row in zip(self._own, rows, strict=True):
            own[:] = slots[row[0]]
            own[: len(row)] = [slots[node] for node in row]

    def advance(self, tree: TokenTree, slots: Sequence[int], nodes: range) -> bool:
        """Returns False if new tables are needed: these nodes fork or begin a sequence, or many have ended."""
        parents = list(tree.parents[nodes.start : nodes.stop])
        if len(set(parents).intersection(self._nodes)) < len(nodes) or 2 * len(nodes) <= self._first_rows:
            return False
        if parents != list(self._nodes):
            kept = [parent - self._nodes.start for parent in parents]
            self._own, self._starts, self._lengths = self._own[kept], self._starts[kept], self._lengths[kept]
            self._shared_depths = self._shared_depths.index_select(0, on_device(kept, self._device))
        if (missing := self._kind.decoding_keys.above(int(self._lengths.max()) + 1) - self._own.shape[1]) > 0:
            self._own = numpy.pad(self._own, ((0, 0), (0, missing)), "edge")
        self._own[numpy.arange(len(nodes)), self._lengths] = slots[nodes.start : nodes.stop]
        self._nodes, self._lengths = nodes, self._lengths + 1
        return True

    def rows(self) -> list[int]:
        """The sequence in each row of a pass. A padding row repeats the first, and writes the same to the same slot."""
        count = len(self._nodes)
        return [*range(count), *[0] * (self._kind.decoding_rows.above(count) - count)]

    def tensors(self) -> dict[str, Tensor]:
        rows = self.rows()
        own, starts, lengths = self._own[rows], self._starts[rows], self._lengths[rows]
        columns = numpy.arange(own.shape[1])
        tables = {
            "slots": own[numpy.arange(len(rows)), lengths - 1],
            "depths": starts + lengths - 1,
            "own": own.ravel(),
            "own_depths": numpy.where(columns < lengths[:, None], starts[:, None] + columns, UNSEEN),
        }
        shared_depths = self._shared_depths.index_select(0, on_device(rows, self._device))
        shared = {"shared": self._shared, "shared_depths": shared_depths}
        return {name: torch.from_numpy(table) for name, table in tables.items()} | shared


class DecodeAttention:
    """An `Attention` for one pass. It depends on the tables' values only through tensor operations."""

    def __init__(self, pool: Pool, tables: Mapping[str, Tensor]) -> None:
        self._pool, self._slots = pool, tables["slots"]
        self._shared, self._own = tables["shared"], tables["own"]
        self._distances = tables["depths"][:, None] - torch.cat([tables["shared_depths"], tables["own_depths"]], 1)
        self._masks: dict[tuple[int, int | None], Tensor] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, settings: AttentionOptions) -> Tensor:
        keys, values = self._pool.write_layer(self._slots, layer, key, value)
        (_, heads, count, width), kv_heads = query.shape, len(keys)
        sharing, shared = heads // kv_heads, len(self._shared)

        # Heads that share a key head become extra rows. Scores need fp32: Qwen2's reach 65,000.
        queries = query.float().reshape(kv_heads, sharing, count, width).transpose(1, 2).reshape(kv_heads, -1, width)
        own_keys = keys.index_select(1, self._own).view(kv_heads * count, -1, width)
        scores = queries.reshape(-1, sharing, width).bmm(own_keys.float().mT).view(kv_heads, count * sharing, -1)
        if shared:
            scores = torch.cat([queries.bmm(keys.index_select(1, self._shared).float().mT), scores], 2)
        weights = attention_weights(scores, self._mask(sharing, settings.window), width, settings).to(value.dtype)

        own_values = values.index_select(1, self._own).view(kv_heads * count, -1, values.shape[2])
        own_weights = weights[:, :, shared:].reshape(kv_heads * count, sharing, -1)
        attended = own_weights.bmm(own_values).view(kv_heads, count * sharing, -1)
        if shared:
            attended.baddbmm_(weights[:, :, :shared], values.index_select(1, self._shared))
        return attended.view(kv_heads, count, -1).transpose(0, 1).reshape(1, count, heads, -1)

    def _mask(self, sharing: int, window: int | None) -> Tensor:
        if (sharing, window) not in self._masks:
            hidden = self._distances >= (window or -UNSEEN)
            mask = torch.zeros_like(hidden, dtype=torch.float32).masked_fill_(hidden, -torch.inf)
            self._masks[sharing, window] = mask[:, None].expand(-1, sharing, -1).flatten(0, 1)
        return self._masks[sharing, window]


def _own_nodes(paths: Sequence[list[int]]) -> list[list[int]]:
    """The end of each path that goes into its own row. One long path must not make every row that long."""
    counts = Counter(chain(*paths))
    many = max(2, SHARED_BY * len(paths))  # a node on this many paths is read once for all
    longest = max(ROW_TOKENS, 2 * len(counts) // len(paths))
    return [[node for node in path[-longest:] if counts[node] < many] for path in paths]

"""The keys, values and hidden states of a growing token tree, for one version of the weights."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from claw.model.decoding.attention import DecodeAttention, DecodingTables
from claw.model.decoding.pool import Pool
from claw.model.forward.attention import Attention, TreeAttention
from claw.model.forward.tree import ROOT, TokenTree
from claw.model.hardware.transfer import on_device
from claw.model.weights.lora import Adapter

STATES = "states"


class Decoder(Hashable, Protocol):
    """A model without its head."""

    device: torch.device
    chunk_tokens: int

    def inputs(self, tree: TokenTree, nodes: Sequence[int]) -> dict[str, Tensor]: ...

    def forward(self, inputs: dict[str, Tensor], attention: Attention, adapter: Adapter) -> Tensor:
        """Returns [nodes, hidden]."""


class PrefixCache:
    """A `Cache` whose cursor is a node. A node gets its slot when it is added, and is computed when first needed."""

    keeps_prefixes = True

    def __init__(self, decoder: Decoder, pool: Pool, adapter: Adapter) -> None:
        self.tree = TokenTree()
        self._decoder, self._adapter, self._pool = decoder, adapter, pool
        self._slots: list[int] = []  # of the nodes
        self._computed = 0
        self._ends: dict[int, None] = {}  # of the sequences, the least recently used first
        self._decoding: DecodingTables | None = None

    def __len__(self) -> int:
        return len(self.tree)

    def add(self, ids: Sequence[int], after: int | None = None) -> int:
        end = self.tree.add(ids, ROOT if after is None else after)[-1]
        self._slots += self._pool.take(len(self.tree) - len(self._slots))
        for node in (after, end):
            self._ends.pop(ROOT if node is None else node, None)
        self._ends[end] = None
        return end

    def held(self, ids: Sequence[int]) -> int:
        return self.tree.known(ids)

    def states(self, cursors: Sequence[int]) -> Tensor:
        self._compute_pending()
        return self._pool.stores[STATES][0].index_select(0, self._slots_of(cursors))

    def keys_and_values(self, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Returns copies of those that `read` has computed."""
        stores = self._pool.stores
        return stores["keys", layer].index_select(1, slots), stores["values", layer].index_select(1, slots)

    def read(self, ids: Sequence[int]) -> Tensor:
        """Computes one sequence, in the place of any others if there is no room. Returns its slots."""
        if len(ids) - self.held(ids) > self._pool.room:
            self.shrink(0, self.tree.add(ids[: self.held(ids)])[-1:])
        end = self.add(ids)
        self._compute_pending()
        return self._slots_of([*self.tree.ancestors(end), end])

    def shrink(self, tokens: int, cursors: Sequence[int] = ()) -> list[int]:
        kept = {ROOT}
        for cursor in cursors:
            kept.update(self._path_below(cursor, kept))
        for end in reversed(self._ends):
            if (room := tokens - (len(kept) - 1)) <= 0:
                break
            kept.update(self._path_below(end, kept)[:room])  # its start, if not all of it fits
        old, nodes = self.tree, sorted(kept - {ROOT})
        self.tree, numbers = TokenTree(), {ROOT: ROOT}
        for node in nodes:
            (numbers[node],) = self.tree.add([old.tokens[node]], numbers[old.parents[node]])
        self._pool.give_back(slot for node, slot in enumerate(self._slots) if node not in kept)
        self._slots = [self._slots[node] for node in nodes]
        self._ends = {numbers[node]: None for node in self._ends if node in numbers}
        self._computed, self._decoding = sum(node < self._computed for node in nodes), None
        return [numbers[cursor] for cursor in cursors]

    def _slots_of(self, nodes: Sequence[int]) -> Tensor:
        return on_device([self._slots[node] for node in nodes], self._decoder.device)

    def _path_below(self, node: int, kept: set[int]) -> list[int]:
        path = []
        while node not in kept:
            path.append(node)
            node = self.tree.parents[node]
        return path[::-1]

    @torch.no_grad()
    def _compute_pending(self) -> None:
        while self._computed < len(self.tree):
            nodes = range(self._computed, min(self._computed + self._decoder.chunk_tokens, len(self.tree)))
            if all(self._can_decode(node, nodes.start) for node in nodes):
                self._decode(nodes)
            else:
                self._prefill(nodes)
            self._computed = nodes.stop

    def _can_decode(self, node: int, computed: int) -> bool:
        """Whether it is a token of text whose parent is computed. A picture's token needs a prefill."""
        return 0 <= self.tree.parents[node] < computed and self.tree.tokens[node] >= 0

    def _prefill(self, nodes: range) -> None:
        self._decoding, slots = None, self._slots_of(nodes)
        store = partial(self._pool.write_layer, slots)
        attention = TreeAttention(self.tree.parents, self.tree.depths, nodes, store, self._slots)
        states = self._decoder.forward(self._decoder.inputs(self.tree, nodes), attention, self._adapter)
        self._pool.write(STATES, slots, states[None])

    def _decode(self, nodes: range) -> None:
        decoder = self._decoder
        if self._decoding is None or not self._decoding.advance(self.tree, self._slots, nodes):
            self._decoding = DecodingTables(self.tree, self._slots, nodes, decoder.device)
        inputs = decoder.inputs(self.tree, [nodes[row] for row in self._decoding.rows()])

        def decoding_pass(buffers: dict[str, Tensor]) -> None:
            attention = DecodeAttention(self._pool, buffers)
            states = decoder.forward({name: buffers[name] for name in inputs}, attention, self._adapter)
            self._pool.write(STATES, buffers["slots"], states[None])

        weights = decoder, self._adapter
        self._pool.replays.run(weights, decoding_pass, inputs | self._decoding.tensors(), decoder.device)

"""One branch a row, through the model's own cache: for recurrent and convolutional layers, which no mask can fork.

A row is trained a chunk at a time, with exact gradients. A pass without gradients notes what the model remembers before
each chunk. The chunks then run last to first, and each hands the gradient of that memory to the one before it.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from claw.model.head import Head
from claw.model.past import Past, stacked
from claw.model.runner import Span, Visitor
from claw.records import Ids


class RowRunner:
    def __init__(self, model: Any, head: Head, chunk_tokens: int, batched: bool) -> None:
        """With no `chunk_tokens` a row is read whole. Unless `batched`, it is read anew for every token."""
        self._decoder, self._config, self._device = model.base_model, model.config, model.device
        self._takes = inspect.signature(type(self._decoder).forward).parameters
        self.logits, self.chunk_tokens, self.batched = head, chunk_tokens, batched

    def new_cache(self) -> "RowCache":
        return RowCache(self)

    def run(self, spans: Sequence[Span], visit: Visitor) -> int:
        offset = 0
        for span in spans:
            self._run_row(span, offset, visit)
            offset += span.wanted
        return sum(len(span.ids) for span in spans)

    def read(self, ids: Sequence[int]) -> tuple[Tensor, Past | None]:
        """A row's last state, and its past."""
        past = Past(self._config) if self.batched else None
        for chunk in self._cut(len(ids)):
            states = self._forward([ids[chunk]], past)
        return states[0, -1], past

    def step(self, tokens: list[int], lengths: list[int], past: Past) -> Tensor:
        """[rows, hidden], after one more token in each row. A row has read `length` tokens before it."""
        read, options = torch.tensor(lengths, device=self._device)[:, None], {}
        if past.tokens:
            options["attention_mask"] = (torch.arange(past.tokens, -1, -1, device=self._device) <= read).long()
        if "position_ids" in self._takes:
            options["position_ids"] = read
        return self._forward([[token] for token in tokens], past, **options)[:, 0]

    def _run_row(self, span: Span, offset: int, visit: Visitor) -> None:
        chunks, first = self._cut(len(span.ids)), len(span.ids) - span.wanted
        owed: list[Tensor | None] = []
        for chunk, before in reversed(list(zip(chunks, self._pasts(span.ids, chunks), strict=True))):
            wanted = range(max(first, chunk.start), chunk.stop)
            if not wanted and not torch.is_grad_enabled():
                break
            leaves = [tensor.detach().requires_grad_() for tensor in before.tensors()] if before else []
            past = before.holding([leaf.clone() for leaf in leaves]) if before else None
            states = self._forward([span.ids[chunk]], past)[0, wanted.start - chunk.start :]
            gradient = visit([offset + at - first for at in wanted], states.detach()) if wanted else None
            if torch.is_grad_enabled():
                debts = [(states, gradient), *zip(past.tensors() if past else [], owed, strict=False)]
                due = [(output, debt) for output, debt in debts if debt is not None and output.requires_grad]
                torch.autograd.backward([output for output, _ in due], [debt for _, debt in due])
                owed = [leaf.grad for leaf in leaves]

    @torch.no_grad()
    def _pasts(self, ids: Ids, chunks: list[slice]) -> list[Past | None]:
        """The past before each chunk. Their keys are views of the last one's, or memory would grow with the square."""
        if len(chunks) == 1:
            return [None]
        past, noted = Past(self._config), [Past(self._config)]
        for chunk in chunks[:-1]:
            self._forward([ids[chunk]], past)
            noted.append(past.mapped(lambda _, tensor, grows: torch.empty(0) if grows else tensor.clone()))
        last = past.tensors()

        def with_keys(one: Past, tokens: int) -> Past:
            return one.mapped(lambda number, tensor, grows: last[number][:, :, :tokens] if grows else tensor)

        return [with_keys(one, chunk.start) for one, chunk in zip(noted, chunks, strict=True)]

    def _cut(self, tokens: int) -> list[slice]:
        """No chunk is a lone token, for which models take a path that has no gradient."""
        count = -(-tokens // max(3, self.chunk_tokens)) if self.chunk_tokens else 1
        return [slice(*ends) for ends in pairwise(tokens * index // count for index in range(count + 1))]

    def _forward(self, rows: Sequence[Sequence[int]], past: Past | None, **options: Any) -> Tensor:
        if past is not None:
            options["cache_params" if "cache_params" in self._takes else "past_key_values"] = past
        ids = torch.tensor(rows, device=self._device)
        return self._decoder(input_ids=ids, use_cache=past is not None, **options)[0]


@dataclass(eq=False)
class Row:
    ids: list[int]
    read: int = 0


class RowCache:
    """The rows that were last asked for are one batch, which takes each next token in a single pass."""

    def __init__(self, runner: RowRunner) -> None:
        self._trunk = runner
        self._batch: list[Row] = []
        self._past: Past | None = None
        self._unread = 0

    def __len__(self) -> int:
        return self._unread + sum(row.read for row in self._batch)

    def add(self, ids: Sequence[int], after: Row | None = None) -> Row:
        row = after or Row([])
        row.ids += ids
        self._unread += len(ids)
        return row

    @torch.no_grad()
    def states(self, cursors: Sequence[Row]) -> Tensor:
        asked, found, pasts = dict.fromkeys(cursors), dict[Row, Tensor](), []
        kept = [place for place, row in enumerate(self._batch) if row in asked and len(row.ids) == row.read + 1]
        if kept and (past := self._past) is not None:
            rows = [self._batch[place] for place in kept]
            lengths = [row.read for row in rows]
            pasts.append(past if len(kept) == len(self._batch) else past.rows(kept, max(lengths)))
            found.update(zip(rows, self._trunk.step([row.ids[-1] for row in rows], lengths, pasts[0]), strict=True))
        new = [row for row in asked if row not in found]
        prompts = {ids: self._trunk.read(ids) for ids in dict.fromkeys(tuple(row.ids) for row in new)}
        for row in new:
            found[row], past = prompts[tuple(row.ids)]
            pasts += [] if past is None else [past]
        for row in found:
            row.read = len(row.ids)
        self._batch, self._unread = list(found), 0
        self._past = stacked(pasts) if len(pasts) > 1 else next(iter(pasts), None)
        return torch.stack([found[row] for row in cursors])

"""One branch a row, through the model's own forward pass: for architectures that a tree mask does not fit."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from claw.model.trunk import Span, Visitor
from claw.records import Ids


class RowTrunk:
    chunk_tokens = 0

    def __init__(self, model: Any) -> None:
        self._model = model
        self._pass = threading.local()  # sampler and learner may run at once
        model.get_output_embeddings().register_forward_pre_hook(self._intercept)

    def new_cache(self) -> "RowCache":
        return RowCache(self)

    def sweep(self, spans: Sequence[Span], visit: Visitor) -> int:
        offset = 0
        for span in spans:
            states = self.run(span.ids, use_cache=False)[0][-span.wanted :]
            gradient = visit(list(range(offset, offset + span.wanted)), states.detach())
            if gradient is not None:
                states.backward(gradient)
            offset += span.wanted
        return sum(len(span.ids) for span in spans)

    def logits(self, states: Tensor, allowed: Ids | None) -> Tensor:
        # Models cap or scale their logits after the head, so the states go through the model's own code.
        logits = self.run([0], head_input=states, use_cache=False)[1].logits[0]
        return logits if allowed is None else logits[:, list(allowed)]

    def run(self, ids: Sequence[int], head_input: Tensor | None = None, **options: Any) -> tuple[Tensor, Any]:
        """The states that reach the head, and the model's output. The head gets `head_input`, or the last state."""
        self._pass.head_input = head_input
        output = self._model(input_ids=torch.tensor([ids], device=self._model.device), **options)
        return vars(self._pass).pop("reached"), output

    def _intercept(self, _head: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        self._pass.reached = inputs[0][0]
        return inputs[0][:, -1:] if self._pass.head_input is None else self._pass.head_input[None]


@dataclass
class Row:
    ids: list[int] = field(default_factory=list)
    read: int = 0
    past: Any = None


class RowCache:
    """Each reply has the model's own cache, which lives in its cursor. Nothing is shared."""

    def __init__(self, trunk: RowTrunk) -> None:
        self._trunk = trunk

    def __len__(self) -> int:
        return 0

    def add(self, ids: Sequence[int], after: Row | None = None) -> Row:
        row = after or Row()
        row.ids += ids
        return row

    @torch.no_grad()
    def states(self, cursors: Sequence[Row]) -> Tensor:
        return torch.stack([self._advance(row) for row in cursors])

    def _advance(self, row: Row) -> Tensor:
        states, output = self._trunk.run(row.ids[row.read :], use_cache=True, **(row.past or {}))
        row.past = {name: output[name] for name in ("past_key_values", "cache_params") if name in output}
        row.read = len(row.ids) if row.past else 0
        return states[-1]

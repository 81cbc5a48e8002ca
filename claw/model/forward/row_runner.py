"""Runs each sequence as its own row, for recurrent and convolutional layers, which a tree mask cannot branch.

A row is trained one chunk at a time, with exact gradients. A pass without gradients records the cached state before
each chunk. The chunks then run last to first, and each passes that state's gradient to the chunk before it.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import cache_utils as caches

from claw.model.decoding.pool import Pool
from claw.model.forward.head import Head
from claw.model.forward.runner import Span, Visitor
from claw.model.weights.lora import TRAINED, Adapter
from claw.records import Ids

# Sliding-window layers are replaced by ones that keep every key, so that all rows' keys end at the same position.
FULL_LENGTH_LAYERS = {
    caches.DynamicSlidingWindowLayer: caches.DynamicLayer,
    caches.LinearAttentionAndSlidingWindowAttentionLayer: caches.LinearAttentionAndFullAttentionLayer,
}
SUPPORTED_LAYERS = {*FULL_LENGTH_LAYERS.values(), caches.LinearAttentionLayer}
CACHE_NAMES = "cache", "cache_params"  # of the argument, in newer transformers and in Mamba


class CachedState(caches.DynamicCache):
    """The model's own cache, with one row per sequence. Keys and values grow with length; recurrent states do not."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        for index, layer in enumerate(self.layers):
            self.layers[index] = FULL_LENGTH_LAYERS[type(layer)]() if type(layer) in FULL_LENGTH_LAYERS else layer
            if type(self.layers[index]) not in SUPPORTED_LAYERS:
                raise TypeError(f"A {type(layer).__name__} holds more than keys, values and recurrent states.")

    def update_recurrent_state(self, states: Tensor, layer_idx: int, state_idx: int = 0, **options: Any) -> Tensor:
        """Clones the state first, because it is overwritten in place and the backward pass needs the old value."""
        stored = self.layers[layer_idx].recurrent_states
        if torch.is_grad_enabled() and stored[state_idx] is not None:
            stored[state_idx] = stored[state_idx].clone()
        return super().update_recurrent_state(states, layer_idx, state_idx, **options)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Positions and masks ask the first layer. A recurrent one's own count is wrong once rows are joined or cut."""
        return self.tokens if layer_idx == 0 and self.tokens else super().get_seq_length(layer_idx)

    @property
    def tokens(self) -> int:
        """The length of the cached keys, or 0 in a model without attention."""
        return next((holder[name].shape[2] for holder, name, grows in self._slots() if grows), 0)

    def tensors(self) -> list[Tensor]:
        return [holder[name] for holder, name, _ in self._slots()]

    def mapped(self, change: Callable[[int, Tensor, bool], Tensor]) -> "CachedState":
        """Returns a copy with each tensor replaced by `change(index, tensor, whether it grows with length)`.

        Nothing else is shared either, since a layer may change any of its fields in place, such as a count of tokens.
        """
        other = deepcopy(self, {id(tensor): tensor for tensor in self.tensors()})
        for number, (holder, name, grows) in enumerate(other._slots()):
            holder[name] = change(number, holder[name], grows)
        return other

    def with_tensors(self, tensors: Sequence[Tensor]) -> "CachedState":
        return self.mapped(lambda number, *_: tensors[number])

    def rows(self, kept: list[int], tokens: int) -> "CachedState":
        """Returns the `kept` rows, without the padding before their last `tokens` positions."""
        return self.mapped(lambda _, tensor, grows: tensor[kept, :, -tokens:] if grows else tensor[kept])

    def _slots(self) -> Iterator[tuple[dict[Any, Any], Any, bool]]:
        for fields in (layer.__dict__ for layer in self.layers):
            yield from ((fields, name, True) for name in ("keys", "values") if fields.get(name) is not None)
            for states in (fields.get("conv_states", {}), fields.get("recurrent_states", {})):
                yield from ((states, index, False) for index, state in states.items() if state is not None)


def stack_states(parts: Sequence[CachedState]) -> CachedState:
    """Concatenates the rows of several states. Shorter keys are padded on the left."""
    tensors, longest = [part.tensors() for part in parts], max(part.tokens for part in parts)

    def join(number: int, _: Tensor, grows: bool) -> Tensor:
        some = [own[number] for own in tensors]
        return torch.cat([pad(one, (0, 0, longest - one.shape[2], 0)) if grows else one for one in some])

    return parts[0].mapped(join)


class RowRunner:
    """A `ModelRunner` that uses the model's own cache, and shares no prefixes in training."""

    def __init__(self, model: Any, head: Head, chunk_tokens: int, batched: bool) -> None:
        """With `chunk_tokens` 0, a row is not chunked. Unless `batched`, it is recomputed for every new token."""
        self._decoder, self._config, self._device = model.base_model, model.config, model.device
        self._parameters = inspect.signature(type(self._decoder).forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in self._parameters), "past_key_values")
        self.logits, self.chunk_tokens, self.batched = head, chunk_tokens, batched

    def new_cache(self, pool: Pool, adapter: Adapter = TRAINED) -> "RowCache":
        """The model's own cache holds the rows, so the pool stays empty."""
        return RowCache(self, adapter)

    def run(self, spans: Sequence[Span], visit: Visitor, adapter: Adapter = TRAINED) -> int:
        offset = 0
        for span in spans:
            with adapter.applied():
                self._run_row(span, offset, visit)
            offset += span.wanted
        return sum(len(span.ids) for span in spans)

    def read(self, ids: Sequence[int]) -> tuple[Tensor, CachedState | None]:
        """Returns a row's last hidden state, and the model's cached state after it."""
        past = CachedState(self._config) if self.batched else None
        for chunk in self._cut(len(ids)):
            states = self._forward([ids[chunk]], past)
        return states[0, -1], past

    def step(self, tokens: list[int], lengths: list[int], past: CachedState) -> Tensor:
        """Feeds one more token to each row, and returns [rows, hidden]. `lengths` are the tokens already cached."""
        read, options = torch.tensor(lengths, device=self._device)[:, None], {}
        if past.tokens:
            options["attention_mask"] = (torch.arange(past.tokens, -1, -1, device=self._device) <= read).long()
        if "position_ids" in self._parameters:
            options["position_ids"] = read
        return self._forward([[token] for token in tokens], past, **options)[:, 0]

    def _run_row(self, span: Span, offset: int, visit: Visitor) -> None:
        chunks, first = self._cut(len(span.ids)), len(span.ids) - span.wanted
        state_grads: list[Tensor | None] = []
        for chunk, before in reversed(list(zip(chunks, self._states_before(span.ids, chunks), strict=True))):
            wanted = range(max(first, chunk.start), chunk.stop)
            if not wanted and not torch.is_grad_enabled():
                break
            leaves = [tensor.detach().requires_grad_() for tensor in before.tensors()] if before else []
            past = before.with_tensors([leaf.clone() for leaf in leaves]) if before else None
            states = self._forward([span.ids[chunk]], past)[0, wanted.start - chunk.start :]
            gradient = visit([offset + at - first for at in wanted], states.detach()) if wanted else None
            if torch.is_grad_enabled():
                pairs = [(states, gradient), *zip(past.tensors() if past else [], state_grads, strict=False)]
                roots = [(output, grad) for output, grad in pairs if grad is not None and output.requires_grad]
                torch.autograd.backward([output for output, _ in roots], [grad for _, grad in roots])
                state_grads = [leaf.grad for leaf in leaves]

    @torch.no_grad()
    def _states_before(self, ids: Ids, chunks: list[slice]) -> list[CachedState | None]:
        """Returns the state before each chunk. Keys are views of the last state's, or memory would be quadratic."""
        if len(chunks) == 1:
            return [None]
        past, snapshots = CachedState(self._config), [CachedState(self._config)]
        for chunk in chunks[:-1]:
            self._forward([ids[chunk]], past)
            snapshots.append(past.mapped(lambda _, tensor, grows: torch.empty(0) if grows else tensor.clone()))
        last = past.tensors()

        def with_keys(one: CachedState, tokens: int) -> CachedState:
            return one.mapped(lambda number, tensor, grows: last[number][:, :, :tokens] if grows else tensor)

        return [with_keys(one, chunk.start) for one, chunk in zip(snapshots, chunks, strict=True)]

    def _cut(self, tokens: int) -> list[slice]:
        """Cuts a row into chunks of two tokens or more. Models treat one token as decoding, which has no gradient."""
        count = -(-tokens // max(3, self.chunk_tokens)) if self.chunk_tokens else 1
        return [slice(*ends) for ends in pairwise(tokens * index // count for index in range(count + 1))]

    def _forward(self, rows: Sequence[Sequence[int]], past: CachedState | None, **options: Any) -> Tensor:
        if past is not None:
            options[self._cache_name] = past
        ids = torch.tensor(rows, device=self._device)
        return self._decoder(input_ids=ids, use_cache=past is not None, **options)[0]


@dataclass(eq=False)
class TokenRow:
    """One sequence in a `RowCache`, and how many of its tokens the model has read."""

    ids: list[int]
    read: int = 0


class RowCache:
    """The sampler's cache for a `RowRunner`. The rows last asked for form a batch that decodes in one pass."""

    keeps_prefixes = False

    def __init__(self, runner: RowRunner, adapter: Adapter) -> None:
        self._runner, self._adapter = runner, adapter
        self._batch: list[TokenRow] = []
        self._past: CachedState | None = None
        self._unread = 0

    def __len__(self) -> int:
        return self._unread + sum(row.read for row in self._batch)

    def add(self, ids: Sequence[int], after: TokenRow | None = None) -> TokenRow:
        row = after or TokenRow([])
        row.ids += ids
        self._unread += len(ids)
        return row

    def held(self, ids: Sequence[int]) -> int:
        return 0

    def shrink(self, tokens: int, cursors: Sequence[TokenRow] = ()) -> list[TokenRow]:
        kept = [place for place, row in enumerate(self._batch) if row in cursors]
        self._batch = [self._batch[place] for place in kept]
        longest = max((row.read for row in self._batch), default=0)
        self._past = self._past.rows(kept, longest) if kept and self._past is not None else None
        self._unread = sum(len(row.ids) - row.read for row in cursors)
        return list(cursors)

    @torch.no_grad()
    def states(self, cursors: Sequence[TokenRow]) -> Tensor:
        with self._adapter.applied():
            return self._states(cursors)

    def _states(self, cursors: Sequence[TokenRow]) -> Tensor:
        asked, found, pasts = dict.fromkeys(cursors), dict[TokenRow, Tensor](), []
        kept = [place for place, row in enumerate(self._batch) if row in asked and len(row.ids) == row.read + 1]
        if kept and (past := self._past) is not None:
            rows = [self._batch[place] for place in kept]
            lengths = [row.read for row in rows]
            pasts.append(past if len(kept) == len(self._batch) else past.rows(kept, max(lengths)))
            found.update(zip(rows, self._runner.step([row.ids[-1] for row in rows], lengths, pasts[0]), strict=True))
        new = [row for row in asked if row not in found]
        prompts = {ids: self._runner.read(ids) for ids in dict.fromkeys(tuple(row.ids) for row in new)}
        for row in new:
            found[row], past = prompts[tuple(row.ids)]
            pasts += [] if past is None else [past]
        for row in found:
            row.read = len(row.ids)
        self._batch, self._unread = list(found), 0
        self._past = stack_states(pasts) if len(pasts) > 1 else next(iter(pasts), None)
        return torch.stack([found[row] for row in cursors])

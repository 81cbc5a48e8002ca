"""The state that a model caches for the tokens it has read, as a list of tensors that can be cut and stacked."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import cache_utils as caches

# Sliding-window layers are replaced by ones that keep every key, so that all rows' keys end at the same position.
FULL_LENGTH_LAYERS = {
    caches.DynamicSlidingWindowLayer: caches.DynamicLayer,
    caches.LinearAttentionAndSlidingWindowAttentionLayer: caches.LinearAttentionAndFullAttentionLayer,
}
SUPPORTED_LAYERS = {*FULL_LENGTH_LAYERS.values(), caches.LinearAttentionLayer}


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

    @property
    def tokens(self) -> int:
        """The length of the cached keys, or 0 in a model without attention."""
        return next((holder[name].shape[2] for holder, name, grows in self._slots() if grows), 0)

    def tensors(self) -> list[Tensor]:
        return [holder[name] for holder, name, _ in self._slots()]

    def mapped(self, change: Callable[[int, Tensor, bool], Tensor]) -> "CachedState":
        """Returns a copy with each tensor replaced by `change(index, tensor, whether it grows with length)`."""
        other = copy(self)
        other.layers = list(map(copy, self.layers))
        for fields in (layer.__dict__ for layer in other.layers):
            fields.update({name: dict(value) for name, value in fields.items() if isinstance(value, dict)})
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

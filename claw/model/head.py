"""From a model's last states to its logits, through its own code, since many scale or cap them."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from claw.model.lora import Projection
from claw.records import Ids


class _Given:
    """Stands in for the decoder's output. Its other fields, such as a cache, are None."""

    def __init__(self, states: Tensor, allowed: Ids | None) -> None:
        self.last_hidden_state, self.allowed = states[None], allowed

    def __getitem__(self, index: int | slice) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


_GIVEN: ContextVar[_Given | None] = ContextVar("given", default=None)  # sampler and learner may run at once


class Head:
    """The model's forward pass, in which the decoder gives the states at once, and only allowed rows are multiplied."""

    def __init__(self, model: Any) -> None:
        self._model, layer = model, model.get_output_embeddings()
        self._projection = Projection(layer)
        self._placeholder = layer.weight.new_zeros(1, 1).long()
        layer.forward = self._project
        for decoder in {model.base_model, model.get_decoder()} - {model, layer}:  # some call the inner one themselves
            decoder.forward = partial(_unless_given, decoder.forward)

    def __call__(self, states: Tensor, allowed: Ids | None) -> Tensor:
        """[states, allowed tokens]"""
        token = _GIVEN.set(_Given(states, allowed))
        try:
            return self._model(input_ids=self._placeholder).logits[0]
        finally:
            _GIVEN.reset(token)

    def _project(self, states: Tensor) -> Tensor:
        given, weight, bias = _GIVEN.get(), self._projection.weight, self._projection.bias
        if given is None or given.allowed is None:
            return self._projection(states.flatten(0, -2)).unflatten(0, states.shape[:-1])
        rows = list(given.allowed)
        return linear(states, weight[rows], None if bias is None else bias[rows])


def _unless_given(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    given = _GIVEN.get()
    return forward(*arguments, **options) if given is None else given

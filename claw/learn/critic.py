"""The critic: a value head, and an adapter of its own on the policy's frozen base model."""

import math
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from claw.learn.batch import Batch
from claw.model.lora import Adapter
from claw.model.network import Network, Reply, span_of
from claw.model.transfer import on_device, take


class Critic:
    """It values the state before each sampled token. It begins at 0 everywhere."""

    def __init__(self, network: Network, seed: int) -> None:
        self._network, generator = network, torch.Generator().manual_seed(seed)

        def parameter(values: Tensor) -> nn.Parameter:
            return nn.Parameter(values.to(network.device))

        self._matrices = {}
        for projection, (down, up) in network.snapshot()[1].matrices.items():
            start = (2 * torch.rand(down.shape, generator=generator) - 1) / math.sqrt(len(down))  # as in PEFT
            self._matrices[projection] = parameter(start), parameter(torch.zeros(up.shape))
        self._head = parameter(torch.zeros(network.model.get_output_embeddings().in_features))
        self._bias = parameter(torch.zeros(1))

    def trainable(self) -> list[nn.Parameter]:
        return [*chain(*self._matrices.values()), self._head, self._bias]

    @torch.no_grad()
    def values(self, replies: Sequence[Reply]) -> list[list[float]]:
        states = self._network.states([span_of(reply) for reply in replies], self._adapter())
        values = self._value(torch.cat(states)).cpu()
        return [some.tolist() for some in values.split([len(one) for one in states])]

    def backward(self, batch: Batch) -> None:
        """Accumulates the gradient of half the squared error."""
        if not (samples := [sample for sample in batch.samples if sample.value_targets]):
            return
        rows = [(target or 0.0, one.weight * (target is not None)) for one in samples for target in one.value_targets]
        targets = on_device(torch.tensor(rows), self._network.device)

        def visit(indices: list[int], states: Tensor) -> Tensor | None:
            target, weight = take(targets, indices).T
            errors = self._value(states.requires_grad_()) - target
            ((weight * errors.square()).sum() / (2 * batch.divisor)).backward()
            return states.grad

        spans = [span_of((one.prompt, one.completion)) for one in samples]
        with torch.enable_grad():
            self._network.runner.run(spans, visit, self._adapter())

    def _adapter(self) -> Adapter:
        """A cast keeps nothing for its backward pass, so many chunks can pass through it."""
        dtype = self._network.dtype
        return Adapter({one: (down.to(dtype), up.to(dtype)) for one, (down, up) in self._matrices.items()})

    def _value(self, states: Tensor) -> Tensor:
        """The states are brought to length 1, or one step of the head would move the values by a lot."""
        return nn.functional.normalize(states.float()) @ self._head + self._bias

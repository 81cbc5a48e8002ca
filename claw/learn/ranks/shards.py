"""FSDP2 shards the fp32 weights, their gradients and the optimiser's state.

Each rank computes with a whole copy of the model, and communicates only once its share of the batch is done. So a
rank may run any number of passes over its token tree, or none, and a step costs the same communication however many
micro-batches it has.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from claw.learn.master_weights import MasterWeights

UNIT_ELEMENTS = 2**26  # gathered at once


class Unit(nn.Module):
    """Some weights that FSDP2 gathers and shards together."""

    def __init__(self, trainable: list[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(nn.Parameter(one.detach().to(torch.float32, copy=True)) for one in trainable)

    def forward(self, gradients: list[Tensor]) -> Tensor:
        """A loss that has these gradients, for FSDP2 to reduce and scatter."""
        terms = [(one * gradient).sum() for one, gradient in zip(self.weights, gradients, strict=True)]
        return torch.stack(terms).sum()


class ShardedMasterWeights(MasterWeights):
    def __init__(self, trainable: list[nn.Parameter], mesh: DeviceMesh) -> None:
        self._mesh = mesh
        super().__init__(trainable)

    def collect_gradients(self) -> None:
        for unit, trainable in self._units:
            gradients = [self._sums.pop(one, one.grad) for one in trainable]
            gradients = [
                torch.zeros_like(one) if got is None else got for one, got in zip(trainable, gradients, strict=True)
            ]
            (unit(gradients) * self._mesh.size()).backward()  # FSDP2 averages, and the ranks' shares must add up
        self.drop_gradients()

    @torch.no_grad()
    def copy_to_model(self) -> None:
        for unit, trainable in self._units:
            unit.unshard()
            for one, weight in zip(trainable, unit.weights, strict=True):
                one.copy_(weight)
            unit.reshard()

    def _make(self) -> list[nn.Parameter]:
        batches: list[list[nn.Parameter]] = [[]]
        for one in self._trainable:
            if sum(map(Tensor.numel, batches[-1])) >= UNIT_ELEMENTS:
                batches.append([])
            batches[-1].append(one)
        self._units = [(cast(Any, fully_shard(Unit(trainable), mesh=self._mesh)), trainable) for trainable in batches]
        return [weight for unit, _ in self._units for weight in unit.weights]

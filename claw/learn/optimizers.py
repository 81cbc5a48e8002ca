"""The optimisers, and their learning rate."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from claw.config.schema import Optimizer, TrainConfig
from claw.learn.master_weights import gather, shard_like

FINAL_LR_SHARE = 0.1
STACK_ELEMENTS = 2**26  # that Muon works on at once


def make_optimizer(parameters: list[torch.nn.Parameter], train: TrainConfig) -> torch.optim.Optimizer:
    if train.optimizer is Optimizer.muon:
        return Muon(parameters, {"lr": train.lr, "momentum": train.beta1, "weight_decay": train.weight_decay})
    return torch.optim.AdamW(
        parameters, train.lr, (train.beta1, train.beta2), weight_decay=train.weight_decay, fused=True
    )


def learning_rate(train: TrainConfig, step: int) -> float:
    """Up in a line, then down in a line. It never reads `steps`, so a run can be extended."""
    rising = min(1.0, step / train.warmup_steps) if train.warmup_steps else 1.0
    falling = max(FINAL_LR_SHARE, 1 - (step - 1) / train.decay_steps) if train.decay_steps else 1.0
    return train.lr * rising * falling


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` with `match_rms_adamw`, but in fp32 and for all matrices of one shape at once.

    An adapter is hundreds of thin matrices, and most CPUs only emulate bf16: torch's own takes half a second a step.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (settings,) = self.param_groups
        by_shape = defaultdict(list)
        for parameter in settings["params"]:
            if parameter.grad is not None:
                by_shape[parameter.shape].append(parameter)
        for shape, parameters in _stacks(by_shape):
            directions = [self._direction(parameter, settings["momentum"]) for parameter in parameters]
            matrices = torch.stack(list(map(gather, directions))).reshape(len(parameters), shape[0], -1)
            scale = settings["lr"] * 0.2 * math.sqrt(max(matrices.shape[1:]))
            for parameter, update in zip(parameters, orthogonalise(matrices), strict=True):
                parameter.mul_(1 - settings["lr"] * settings["weight_decay"])
                parameter.sub_(shard_like(parameter, update.reshape(shape)), alpha=scale)

    def _direction(self, parameter: Any, momentum: float) -> Tensor:
        """Nesterov momentum."""
        state = self.state[parameter]
        if not state:
            state["average"] = torch.zeros_like(parameter)
        return parameter.grad.lerp(state["average"].lerp_(parameter.grad, 1 - momentum), momentum)


def _stacks(by_shape: dict[torch.Size, list[Tensor]]) -> Iterator[tuple[torch.Size, list[Tensor]]]:
    for shape, parameters in by_shape.items():
        size = max(1, STACK_ELEMENTS // shape.numel())
        yield from ((shape, parameters[at : at + size]) for at in range(0, len(parameters), size))


def orthogonalise(matrices: Tensor) -> Tensor:
    """Brings every singular value of [count, rows, columns] near 1, by five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = matrices @ matrices.mT
        matrices = torch.baddbmm(matrices, -4.775 * gram + 2.0315 * gram @ gram, matrices, beta=3.4445)
    return matrices

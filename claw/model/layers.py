"""Faster forward passes for a few layers. Their weights and results stay those of transformers and PEFT."""

from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

# On a CPU, BLAS repacks the right-hand matrix at each call. With few rows, the weight is cheaper on the left.
FEW_ROWS = 256


def project(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` for a matrix of rows."""
    if not rows.is_cpu or len(rows) > FEW_ROWS:
        return nn.functional.linear(rows, weight, bias)
    projected = torch.mm(weight, rows.T).T.contiguous()
    return projected if bias is None else projected + bias


def speed_up(model: Any) -> None:
    for module in model.modules():
        if type(module) is lora.Linear and type(module.base_layer) is nn.Linear:
            base, down, up = module.base_layer, module.lora_A["default"], module.lora_B["default"]
            module.forward = partial(_lora_forward, module, base.weight, base.bias, down.weight, up.weight)


def _lora_forward(layer: Any, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, inputs: Tensor) -> Tensor:
    rows = inputs.flatten(0, -2)
    outputs = project(rows, weight, bias)
    if not layer.disable_adapters:
        narrow = nn.functional.linear(rows, down.to(rows.dtype))
        outputs.addmm_(narrow, up.to(rows.dtype).T, alpha=layer.scaling["default"])
    return outputs.view(*inputs.shape[:-1], -1)

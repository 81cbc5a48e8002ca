"""Faster forward passes for a few layers. Their weights and results stay those of transformers and PEFT."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

HALF_ROUNDING = 2**-25  # half the spacing of the smallest 16-bit floats


class Projection:
    """A frozen linear layer, for a matrix of rows.

    Decoding on a CPU waits for memory, and BLAS repacks the weight at each call. A model published in 16 bits loses
    nothing by being packed once in 16 bits, which halves the reading. The arithmetic stays in 32.
    """

    def __init__(self, layer: nn.Linear) -> None:
        self.weight, self.bias, self.packed = layer.weight, layer.bias, None
        if self.weight.is_cpu and self.weight.dtype == torch.float32 and _fits_16_bits(self.weight):
            with suppress(AttributeError, RuntimeError):  # the kernels are for x86 only
                self.packed = torch.ops.quantized.linear_prepack_fp16(self.weight, self.bias)

    def __call__(self, rows: Tensor) -> Tensor:
        if self.packed is None:
            return nn.functional.linear(rows, self.weight, self.bias)
        if rows.requires_grad:
            return _PackedProduct.apply(rows, self)
        return torch.ops.quantized.linear_dynamic_fp16.default(rows, self.packed)


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, projection: Projection) -> Tensor:
        context.weight = projection.weight
        return projection(rows.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.weight, None


def _fits_16_bits(weight: Tensor) -> bool:
    return all((rows.half() - rows).abs().max() <= HALF_ROUNDING for rows in weight.split(4096))


def speed_up(model: Any) -> None:
    for module in model.modules():
        if type(module) is lora.Linear and type(module.base_layer) is nn.Linear:
            down, up = module.lora_A["default"].weight, module.lora_B["default"].weight
            module.forward = partial(_lora_forward, module, Projection(module.base_layer), down, up)


def _lora_forward(layer: Any, frozen: Projection, down: Tensor, up: Tensor, inputs: Tensor) -> Tensor:
    rows = inputs.flatten(0, -2)
    outputs = frozen(rows)
    if not layer.disable_adapters:
        narrow = nn.functional.linear(rows, down.to(rows.dtype))
        outputs.addmm_(narrow, up.to(rows.dtype).T, alpha=layer.scaling["default"])
    return outputs.view(*inputs.shape[:-1], -1)

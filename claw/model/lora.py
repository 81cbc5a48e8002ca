"""A forward pass for LoRA layers that is faster than PEFT's, and lets each thread use a different adapter."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

HALF_ROUNDING = 2**-25  # half the spacing of the smallest 16-bit floats

Adapter = Mapping[nn.Module, tuple[Tensor, Tensor]]  # each layer's two matrices; an empty one is the base model
_ACTIVE: ContextVar[Adapter | None] = ContextVar("active_adapter", default=None)


class Projection:
    """A linear layer over a matrix of rows, with its weight prepacked in 16 bits where that is lossless.

    CPU decoding is limited by memory bandwidth, and BLAS repacks the weight on each call. Packing once in 16 bits
    halves the bytes read. The arithmetic stays in 32 bits.
    """

    def __init__(self, layer: nn.Linear) -> None:
        self.weight, self.bias, self.packed = layer.weight, layer.bias, None
        frozen = not self.weight.requires_grad
        if frozen and self.weight.is_cpu and self.weight.dtype == torch.float32 and _fits_16_bits(self.weight):
            with suppress(AttributeError, RuntimeError):  # the kernels are for x86 only
                self.packed = torch.ops.quantized.linear_prepack_fp16(self.weight, self.bias)

    def __call__(self, rows: Tensor) -> Tensor:
        if self.packed is None:
            return nn.functional.linear(rows, self.weight, self.bias)
        if rows.requires_grad:
            return _PackedProduct.apply(rows, self)
        return torch.ops.quantized.linear_dynamic_fp16.default(rows, self.packed)


class _PackedProduct(torch.autograd.Function):
    """Adds a backward pass to the packed matrix product, which its kernel lacks."""

    @staticmethod
    def forward(context: Any, rows: Tensor, projection: Projection) -> Tensor:
        context.weight = projection.weight
        return projection(rows.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.weight, None


def _fits_16_bits(weight: Tensor) -> bool:
    return all((rows.half() - rows).abs().max() <= HALF_ROUNDING for rows in weight.split(4096))


@contextmanager
def use_adapter(adapter: Adapter) -> Iterator[None]:
    """Makes models in this thread use `adapter` instead of the weights that are being trained."""
    token = _ACTIVE.set(adapter)
    try:
        yield
    finally:
        _ACTIVE.reset(token)


def copy_adapter(model: Any) -> Adapter:
    return {layer: (down.detach().clone(), up.detach().clone()) for layer, down, up in _lora_layers(model)}


def patch_lora_layers(model: Any) -> None:
    for layer, down, up in _lora_layers(model):
        frozen = Projection(layer.base_layer) if type(layer.base_layer) is nn.Linear else layer.base_layer
        layer.forward = partial(_lora_forward, layer, frozen, (down, up))


def _lora_layers(model: Any) -> Iterator[tuple[Any, Tensor, Tensor]]:
    for layer in model.modules():
        if type(layer) is lora.Linear:
            yield layer, layer.lora_A["default"].weight, layer.lora_B["default"].weight
        elif isinstance(layer, lora.LoraLayer):
            raise ValueError(f"{type(layer.base_layer).__name__} is not a linear layer.")


def _lora_forward(layer: Any, frozen: Callable[[Tensor], Tensor], own: tuple[Tensor, Tensor], inputs: Tensor) -> Tensor:
    rows, active = inputs.flatten(0, -2), _ACTIVE.get()
    outputs = frozen(rows)
    if active is None or layer in active:
        down, up = own if active is None else active[layer]
        narrow = nn.functional.linear(rows, down.to(rows.dtype))
        outputs.addmm_(narrow, up.to(rows.dtype).T, alpha=layer.scaling["default"])
    return outputs.view(*inputs.shape[:-1], -1)

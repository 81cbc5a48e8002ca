"""A layer's small operations. See rows.cpp."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from claw.model.native.library import call


def rms_norm(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """The weight gets no gradient."""
    assert weight.shape == states.shape[-1:]
    states, weight = states.contiguous(), weight.to(states.dtype)
    shared = states.dtype, states.numel() // len(weight), len(weight), float(epsilon), weight

    def forward(states: Tensor) -> Tensor:
        call("rms_norm", *shared, states, outputs := torch.empty_like(states))
        return outputs

    def backward(gradient: Tensor, states: Tensor) -> Tensor:  # on ranks, unpacking `states` has gathered the weight
        call("rms_norm_backward", *shared, states, gradient.contiguous(), grads := torch.empty_like(states))
        return grads

    return _apply(forward, backward, states)


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embeddings of [1, heads, rows, width]."""
    _, heads, rows, width = states.shape
    assert cos.shape == sin.shape == (1, rows, width) and width % 2 == 0
    angles = cos.to(states.dtype).contiguous(), sin.to(states.dtype).contiguous()

    def turn(given: Tensor, direction: float = 1.0) -> Tensor:
        given, outputs = given if given.stride(3) == 1 else given.contiguous(), given.new_empty(1, rows, heads, width)
        strides = given.stride(2), given.stride(1)
        call("rotate", given.dtype, rows, heads, width, *strides, direction, *angles, given, outputs)
        return outputs.transpose(1, 2)

    return _apply(turn, lambda gradient: turn(gradient, -1.0), states, keep=False)


def swiglu(gates: Tensor, values: Tensor) -> Tensor:
    """`silu(gates) * values`."""
    assert (gates.shape, gates.dtype) == (values.shape, values.dtype)

    def forward(gates: Tensor, values: Tensor) -> Tensor:
        call("swiglu", gates.dtype, gates.numel(), gates, values, outputs := torch.empty_like(gates))
        return outputs

    def backward(gradient: Tensor, gates: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        grads = torch.empty_like(gates), torch.empty_like(values)
        call("swiglu_backward", gates.dtype, gates.numel(), gates, values, gradient.contiguous(), *grads)
        return grads

    return _apply(forward, backward, gates.contiguous(), values.contiguous())


def _apply(forward: Callable[..., Tensor], backward: Callable[..., Any], *inputs: Tensor, keep: bool = True) -> Tensor:
    """`backward` gets the output's gradient, and with `keep` the inputs. Decoding skips autograd, which is slow."""
    return _Operation.apply((forward, backward, keep), *inputs) if torch.is_grad_enabled() else forward(*inputs)


class _Operation(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, parts: tuple[Any, Any, bool], *inputs: Tensor) -> Tensor:
        forward, context.backward_pass, keep = parts
        context.save_for_backward(*inputs if keep else ())
        return forward(*inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        grads = context.backward_pass(gradient, *context.saved_tensors)
        return None, *(grads if isinstance(grads, tuple) else (grads,))

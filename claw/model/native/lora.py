"""The adapter's two thin products. See lora.cpp."""

from typing import Any

import torch
from torch import Tensor

from claw.model.native.library import call


def add_low_rank(outputs: Tensor, rows: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """Returns `outputs + rows @ down @ up`, and may overwrite `outputs`."""
    assert (len(outputs), rows.shape[1], down.shape[1], outputs.shape[1]) == (len(rows), len(down), *up.shape)
    inputs = outputs.contiguous(), rows.to(outputs.dtype).contiguous(), down.float(), up.float()
    if torch.is_grad_enabled():
        return _LowRank.apply(*inputs)
    _forward(*inputs)
    return inputs[0]


def _forward(outputs: Tensor, rows: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """Returns `rows @ down`."""
    narrow = down.new_empty(len(rows), len(up))
    call("lora", rows.dtype, *rows.shape, *up.shape, rows, down.contiguous(), up.contiguous(), narrow, outputs)
    return narrow


class _LowRank(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, outputs: Tensor, rows: Tensor, down: Tensor, up: Tensor) -> Tensor:
        context.save_for_backward(rows, down, up, _forward(outputs, rows, down, up))
        context.mark_dirty(outputs)
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        rows, down, up, narrow = context.saved_tensors
        widths = [rows.shape[1], up.shape[1]]
        row_grads, sums = torch.empty_like(rows), up.new_zeros(torch.get_num_threads(), len(up), sum(widths))
        given = rows, down.T.contiguous(), up.T.contiguous(), narrow, gradient.contiguous()
        call("lora_backward", rows.dtype, *rows.shape, *up.shape, *given, row_grads, sums)
        down_grad, up_grad = sums.sum(0).split_with_sizes(widths, 1)
        return gradient, row_grads, down_grad.T, up_grad

"""Products with a frozen weight that bf16 holds exactly. See frozen.cpp."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from claw.model.native.library import call

STRIP = 16


def in_strips(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Keeps an fp32 weight in bf16, which halves the bytes read. The arithmetic stays in 32 bits."""
    width, inputs = weight.shape
    spare = -width % STRIP
    halves = pad(weight.bfloat16(), (0, 0, 0, spare)).view(-1, 2, STRIP // 2, inputs)
    strips = halves.permute(0, 3, 2, 1).contiguous()
    start = pad(weight.new_zeros(width) if bias is None else bias, (0, spare))

    def product(rows: Tensor) -> Tensor:
        count, given = rows.shape
        assert (given, rows.dtype) == (inputs, torch.float32)
        outputs = rows.new_empty(count, width + spare)
        call("frozen_product", rows.dtype, count, inputs, strips.shape[0], rows.contiguous(), strips, start, outputs)
        return outputs[:, :width].contiguous() if spare else outputs

    return product

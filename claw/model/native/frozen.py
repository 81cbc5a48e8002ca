"""Products with a frozen weight that bf16 holds exactly. See frozen.cpp."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from claw.model.native.library import call

STRIP = 16


class Strips:
    """Keeps an fp32 weight in bf16, which halves the bytes read. The arithmetic stays in 32 bits."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.outputs, self.inputs = weight.shape
        self.spare = -self.outputs % STRIP  # columns that fill the last strip
        halves = pad(weight.bfloat16(), (0, 0, 0, self.spare)).view(-1, 2, STRIP // 2, self.inputs)
        self.weight = halves.permute(0, 3, 2, 1).contiguous()
        self.bias = pad(weight.new_zeros(self.outputs) if bias is None else bias, (0, self.spare))

    def __call__(self, rows: Tensor) -> Tensor:
        (count, given), width = rows.shape, self.outputs + self.spare
        assert (given, rows.dtype) == (self.inputs, torch.float32)
        outputs = rows.new_empty(count, width)
        call("frozen_product", rows.dtype, count, given, width, rows.contiguous(), self.weight, self.bias, outputs)
        return outputs[:, : self.outputs].contiguous() if self.spare else outputs

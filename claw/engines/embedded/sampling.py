"""Draws tokens from log-probs, on their device. Only the tokens that were drawn are read back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from claw.engines.engine import Request, Token
from claw.model.hardware.transfer import on_device


class Draw(NamedTuple):
    request: Request
    row: int  # of the log-probs. Several draws may have the same
    uniform: float


def sample_tokens(logprobs: Tensor, draws: Sequence[Draw]) -> list[Token]:
    """The requests share their temperature, their allowed tokens, `top_k` and `top_p`."""
    request = draws[0].request
    ids = request.allowed or range(logprobs.shape[1])
    rows = on_device([draw.row for draw in draws], logprobs.device)
    if request.temperature == 0:
        columns = logprobs.argmax(1)[rows]
    else:
        chances = _truncated(logprobs.exp(), request)
        columns = _invert(chances, [draw.uniform for draw in draws]).gather(0, rows[None])[0]
    drawn = zip(draws, columns.tolist(), logprobs[rows, columns].tolist(), strict=True)
    return [
        Token(ids[column], logprob, _likeliest(logprobs, draw.row, draw.request.alternatives, ids))
        for draw, column, logprob in drawn
    ]


def _truncated(chances: Tensor, request: Request) -> Tensor:
    if not request.top_k and request.top_p == 1:
        return chances
    width = chances.shape[1]
    top, columns = chances.topk(min(request.top_k or width, width))
    is_kept = top.cumsum(1) - top <= request.top_p * top.sum(1, keepdim=True)
    return chances.zero_().scatter_(1, columns, top * is_kept)


def _invert(chances: Tensor, uniforms: Sequence[float]) -> Tensor:
    """[rows, uniforms] columns, by inverting each row's cumulative distribution. An fp32 sum would lose rare tokens."""
    cumulative = chances.cumsum(1, dtype=torch.float64)
    points = on_device(torch.tensor(uniforms, dtype=torch.float64), chances.device) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points, right=True).clamp(max=chances.shape[1] - 1)


def _likeliest(logprobs: Tensor, row: int, count: int, ids: Sequence[int]) -> list[tuple[int, float]]:
    if not count:
        return []
    top, columns = logprobs[row].topk(min(count, logprobs.shape[1]))
    return [(ids[column], logprob) for column, logprob in zip(columns.tolist(), top.tolist(), strict=True)]

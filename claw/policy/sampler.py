"""From log-probs to tokens, for the embedded engine."""

from collections.abc import Sequence

import torch
from torch import Tensor

from claw.policy.engine import Request, Token


def sample_tokens(logprobs: Tensor, rows: Sequence[tuple[Request, float]]) -> list[Token]:
    """Each row has its request, and a uniform number. The requests share a temperature and their allowed tokens."""
    requests, uniforms = zip(*rows, strict=True)
    ids = requests[0].allowed or range(logprobs.shape[1])
    if requests[0].temperature == 0:
        columns = logprobs.argmax(1, keepdim=True)
    else:
        chances = logprobs.exp()
        for row, request in zip(chances, requests, strict=True):
            _truncate(row, request)
        columns = _invert(chances, uniforms)
    drawn = zip(columns[:, 0].tolist(), logprobs.gather(1, columns)[:, 0].tolist(), strict=True)
    return [
        Token(ids[column], logprob, _likeliest(row, request.alternatives, ids))
        for (column, logprob), row, request in zip(drawn, logprobs, requests, strict=True)
    ]


def _truncate(chances: Tensor, request: Request) -> None:
    if request.top_k or request.top_p < 1:
        top, columns = chances.topk(min(request.top_k or len(chances), len(chances)))
        kept = top.cumsum(0) - top <= request.top_p * top.sum()
        chances.zero_()[columns[kept]] = top[kept]


def _invert(chances: Tensor, uniforms: Sequence[float]) -> Tensor:
    """[rows, 1] columns, by inverting each row's cumulative distribution. In fp32 the sum would lose rare tokens."""
    cumulative = chances.cumsum(1, dtype=torch.float64)
    points = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points, right=True).clamp(max=chances.shape[1] - 1)


def _likeliest(logprobs: Tensor, count: int, ids: Sequence[int]) -> list[tuple[int, float]]:
    if not count:
        return []
    top, columns = logprobs.topk(min(count, len(logprobs)))
    return [(ids[column], logprob) for column, logprob in zip(columns.tolist(), top.tolist(), strict=True)]

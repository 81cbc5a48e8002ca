"""Compares claw's log-probs and gradients with stock transformers'. It needs no test tool but pytest."""

import torch

import tiny
from tiny import reply

FORKED = [
    reply(tuple(range(2, 14)), (5, 6, 7)),
    reply(tuple(range(2, 14)), (5, 8)),
    reply((2, 3, 9), (4,), 0.7, (4, 5)),
]
BRANCHING = [reply((first, *range(9, 160)), tuple(range(last, last + 70))) for first in (2, 3) for last in (4, 5)]


def assert_agrees(network, stock, batch, tolerance=1e-4):
    expected = torch.cat([tiny.stock_sampled(stock, *one) for one in batch])
    weights = torch.linspace(0.5, 2, len(expected))
    (weights * expected).sum().backward()
    found = torch.full_like(expected, torch.nan)

    def loss(targets, logprobs):
        sampled = targets.sampled(logprobs).cpu()
        found[targets.indices] = sampled.detach()
        return (weights[targets.indices] * sampled).sum()

    network.score(batch, loss)
    assert torch.allclose(found, expected, atol=tolerance)
    tiny.assert_same_gradient(tiny.take_gradient(network.model), tiny.take_gradient(stock), tolerance)


def assert_decodes(network, stock, batch, tolerance=1e-4):
    """Each reply joins one pass after the one before it, and leaves when it ends."""
    cache, cursors = tiny.new_cache(network), {}
    expected = [tiny.stock_logprobs(stock, *one) for one in batch]
    for now in range(max(row + len(one.ids) for row, (_, one) in enumerate(batch))):
        active = {row: now - row for row, (_, one) in enumerate(batch) if 0 <= now - row < len(one.ids)}
        for row, at in active.items():
            cursors[row] = cache.add([batch[row][1].ids[at - 1]], cursors[row]) if at else cache.add(batch[row][0].ids)
        for state, (row, at) in zip(cache.states([cursors[row] for row in active]), active.items(), strict=True):
            allowed = batch[row][1].allowed and batch[row][1].allowed[at]
            found = network.logprobs(state[None], batch[row][1].temperature, allowed)[0]
            assert torch.allclose(found.cpu(), expected[row][at][list(allowed or range(len(found)))], atol=tolerance)


def pair(folder, architecture, **options):
    path = tiny.make_model(folder, architecture)
    network = tiny.network_of(path, **options)
    return network, tiny.stock_copy(network, path, folder / "adapter")

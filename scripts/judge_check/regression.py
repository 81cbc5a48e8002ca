"""Fits a head: a logistic regression on a judge's states."""

import torch
from torch import Tensor

FOLDS, PENALTY = 5, 0.01


def cross_validated(states: Tensor, classes: Tensor, count: int) -> Tensor:
    """Each case's probabilities, from a head that was fitted without it."""
    chances, fold = torch.zeros(len(states), count), torch.arange(len(states)) % FOLDS
    for held in (fold == number for number in range(FOLDS)):
        chances[held] = torch.nn.functional.linear(states[held], **regress(states[~held], classes[~held], count))
    return chances.softmax(1)


def regress(states: Tensor, classes: Tensor, count: int) -> dict[str, Tensor]:
    """Fits to the standardised states, and gives the weight and the bias for the raw ones."""
    centre, scale = states.mean(0), states.std(0)
    weight, bias = torch.zeros(count, len(centre), requires_grad=True), torch.zeros(count, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = torch.nn.functional.linear((states - centre) / scale, weight, bias)
        value = torch.nn.functional.cross_entropy(logits, classes) + PENALTY * weight.square().sum()
        value.backward()
        return value

    optimizer.step(loss)
    return {"weight": (weight / scale).detach(), "bias": (bias - weight / scale @ centre).detach()}

"""The whole loss. A method is its weights, and a signal that is missing adds nothing."""

from dataclasses import dataclass

import torch
from torch import Tensor

from claw.config.schema import Distillation, MethodConfig
from claw.model.network import Targets


@dataclass
class Signals:
    """What is known at N sampled positions, with V allowed tokens at each."""

    sampler: Tensor  # [N] the log-prob that the token was drawn with
    advantage: Tensor  # [N]
    hinted: Tensor  # [N] whether the teacher had a hint there
    fresh: Tensor  # [N] whether the token was drawn from the weights that are being trained
    reach: Tensor  # [N] how likely the teacher was to write the tokens before it, against the sampler; at most 1
    teacher: Tensor | None = None  # [N, V] log-probs after the hinted prompt
    base: Tensor | None = None  # [N, V] log-probs with the adapter off


def token_losses(student: Tensor, targets: Targets, signals: Signals, method: MethodConfig) -> Tensor:
    """[N] losses, from the student's [N, V] log-probs."""
    sampled = targets.sampled(student)
    ratio = (sampled - signals.sampler).clamp(-20, 20).exp()
    clipped = ratio.clamp(1 - method.clip_low, 1 + method.clip_high)
    losses = -method.rl_weight * torch.minimum(ratio * signals.advantage, clipped * signals.advantage)

    if signals.teacher is not None:
        if method.distillation is Distillation.top_k:
            distillation = top_k_divergence(student, signals.teacher, method.top_k)
        elif method.distillation is Distillation.forward_kl:
            distillation = signals.reach * divergence(signals.teacher, student)
        else:
            pull = (targets.sampled(signals.teacher) - sampled).detach()
            # On a fresh token, any ratio but 1 is only the engine's rounding.
            correction = torch.where(signals.fresh > 0, 1.0, ratio.detach().clamp(max=1 + method.clip_high))
            distillation = -correction * pull.clamp(-method.max_pull_nats, method.max_pull_nats) * sampled
        losses = losses + method.opd_weight * distillation * signals.hinted

    if method.entropy_weight:
        losses = losses + method.entropy_weight * (student.exp() * student).sum(1)
    if signals.base is not None:
        losses = losses + method.kl_weight * divergence(student, signals.base)
    return losses


def divergence(first: Tensor, second: Tensor) -> Tensor:
    """KL(first || second) for each row of log-probs."""
    return (first.exp() * (first - second)).sum(1)


def top_k_divergence(student: Tensor, teacher: Tensor, k: int) -> Tensor:
    """The same over the teacher's k likeliest tokens and one bin for all the rest."""
    if k >= teacher.shape[1]:
        return divergence(student, teacher)
    top = teacher.topk(k).indices

    def binned(logprobs: Tensor) -> Tensor:
        # Summing the rest, not subtracting from 1, stays exact where the top holds nearly everything.
        rest = logprobs.scatter(1, top, -torch.inf).logsumexp(1, keepdim=True)
        return torch.cat([logprobs.gather(1, top), rest], 1)

    return divergence(binned(student), binned(teacher))

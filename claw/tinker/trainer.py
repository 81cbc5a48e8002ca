"""Trains on Tinker with claw's own loss.

The service gives only the log-prob of each sampled id. The loss is computed here from those, and its gradient with
respect to each is sent as that token's weight. For fresh replies the sampler's log-probs serve, so one pass is enough.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

from claw.config.method import MethodConfig
from claw.config.schema import Config
from claw.errors import ClawError
from claw.learn.batch import Batch, LossStats, Sample
from claw.learn.loss_inputs import LossInputs
from claw.model.files import load_architecture
from claw.model.loading import context_tokens
from claw.model.network import Reply, Targets
from claw.tinker.packing import Packed
from claw.tinker.service import Inputs, TinkerService
from claw.tinker.weights import TinkerWeights

log = logging.getLogger(__name__)

ADAM_EPSILON = 1e-8  # torch's, as in the local trainer
NORM_METRICS = ("unclipped_grad_l2", "grad_norm")  # in the name of that metric, which differs by server
# A rehearsal's replies are the teacher's own, so their cross-entropy estimates the forward KL to it.
IMITATION = MethodConfig("sft", rl_weight=0.0, opd_weight=0.0, sft_weight=1.0)


class TinkerTeacher:
    """A frozen model on the service. What it reads at an id is that id's log-prob, as a distribution of one column."""

    device = torch.device("cpu")

    def __init__(self, service: TinkerService, name: str) -> None:
        self._service, self._sampler = service, service.base_sampler(name)

    def read(self, replies: Sequence[Reply]) -> list[Tensor]:
        packed = Packed(replies)
        scores = torch.tensor(packed.gather(self._service.read(self._sampler, packed.sequences)))
        return list(scores[:, None].split([len(completion.ids) for _, completion in replies])) if replies else []

    def logprobs(self, states: Tensor, targets: Targets) -> Tensor:
        return states

    def targets(self, replies: Sequence[Reply]) -> list[Targets]:
        return [_all_targets(replies)]


class TinkerTrainer:
    """A `Trainer` whose gradients and optimiser are on the service."""

    def __init__(self, config: Config, weights: TinkerWeights) -> None:
        self.weights, self._service, self._method, self._train = weights, weights.service, config.method, config.train
        other = config.method.other_teacher
        self._base = TinkerTeacher(self._service, config.model.path)
        self._teacher = TinkerTeacher(self._service, other) if other else self._base
        self.teacher_context = context_tokens(load_architecture(other or config.model.path), config.model)
        self._warned = False

    def values(self, replies: Sequence[Reply]) -> NoReturn:
        raise AssertionError("A critic is refused with the config.")

    def backward(self, batch: Batch) -> LossStats:
        if not batch.samples:
            return LossStats()
        if any(sample.completion.allowed for sample in batch.samples):
            raise ClawError("Tinker cannot train on a choice among replies. Let the environment take free-form ones.")
        method = IMITATION if batch.rehearsal else self._method
        if batch.rehearsal:
            batch = replace(batch, samples=[replace(sample, teacher_prompt=None) for sample in batch.samples])
        inputs = LossInputs(batch, method, self._teacher, self._base)
        packed, targets = Packed(inputs.replies), _all_targets(inputs.replies)
        if batch.learn:
            learned = self._backward(packed, inputs, targets, self._expected_logprobs(batch.samples, method), method)
        else:
            learned = self.weights.sampled_logprobs(inputs.replies)
        inputs.loss(targets, learned[:, None])  # what is logged comes from the learner's own log-probs
        stats = inputs.stats(packed.tokens)
        stats.sums["entropy"] = -learned.sum().item()  # estimated from the sampled ids
        return stats

    def step(self, rate: float) -> float | None:
        train = self._train
        adam = {"learning_rate": rate, "beta1": train.beta1, "beta2": train.beta2, "eps": ADAM_EPSILON}
        adam |= {"weight_decay": train.weight_decay, "grad_clip_norm": train.max_grad_norm}
        measured = self._service.step(self.weights.learner, **adam)
        return next((measured[name] for part in NORM_METRICS for name in measured if part in name), None)

    def save(self, folder: Path) -> None:
        self.weights.save_weights(folder / self.weights.folder_name)

    def load(self, folder: Path) -> None:
        self.weights.load_weights(folder / self.weights.folder_name)

    def discard(self, folder: Path) -> None:
        try:
            self.weights.delete_weights(folder / self.weights.folder_name)
        except (ClawError, ValueError) as error:  # a copy that stays behind is no reason to end a run
            log.log(logging.DEBUG if self._warned else logging.WARNING, "%s", error)
            self._warned = True

    def _expected_logprobs(self, samples: Sequence[Sample], method: MethodConfig) -> Tensor:
        """Where the loss's gradient is taken. That of cross-entropy is the same everywhere."""
        stale = [] if method.sft_weight else [sample for sample in samples if not sample.fresh]
        scores = iter(self.weights.sampled_logprobs([(one.prompt, one.completion) for one in stale]).tolist())
        known = (
            [next(scores) for _ in one.completion.ids]
            if stale and not one.fresh
            else one.old_logprobs or one.completion.logprobs
            for one in samples
        )
        return torch.tensor(list(chain(*known)))

    def _backward(
        self, packed: Packed, inputs: LossInputs, targets: Targets, expected: Tensor, method: MethodConfig
    ) -> Tensor:
        (gradient,) = torch.autograd.grad(inputs.loss(targets, expected.requires_grad_()[:, None]), expected)
        if not gradient.isfinite().all():
            raise ClawError("The loss's gradient is not finite, and was not sent to Tinker. Check the rewards.")
        weights = packed.scatter((-gradient).tolist(), summed=True)
        rows: list[Inputs]
        if method.sft_weight:
            loss, rows = "cross_entropy", [{"weights": row} for row in weights]
        else:  # the service's ratio then corrects for the sampler's rounding
            pairs = zip(weights, packed.scatter(expected.tolist(), summed=False), strict=True)
            loss, rows = "importance_sampling", [{"advantages": row, "logprobs": at} for row, at in pairs]
        return torch.tensor(packed.gather(self._service.backward(self.weights.learner, packed.sequences, loss, rows)))


def _all_targets(replies: Sequence[Reply]) -> Targets:
    count = sum(len(completion.ids) for _, completion in replies)
    return Targets(list(range(count)), torch.zeros(count, dtype=torch.long), 1.0, None)

"""What a trainer is given and what it returns, and the flat tensors that the loss reads."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from claw.config.checks import locate
from claw.config.schema import Distillation, MethodConfig
from claw.learn.loss import Signals
from claw.learn.teacher import Teacher
from claw.model.network import Targets
from claw.records import Completion, Prompt


@dataclass
class Sample:
    """One turn, reduced to the numbers that a trainer needs."""

    prompt: Prompt
    completion: Completion
    advantage: float
    teacher_prompt: Prompt | None  # with the hint
    fresh: bool  # sampled from the weights that are being trained


@dataclass
class Batch:
    samples: list[Sample]
    total_tokens: int  # of the whole step, which the loss is a mean over
    learn: bool  # False only measures


@dataclass
class LossStats:
    """What a backward pass measured."""

    loss: float = 0.0
    gap: float = 0.0  # in log-prob between sampler and learner, summed over the fresh tokens
    computed: int = 0  # tokens
    pulls: list[list[float] | None] = field(default_factory=list)  # `Turn.pull`, for each sample


class LossInputs:
    """A batch with the teacher's targets computed, as tensors with one row for each sampled token."""

    def __init__(self, batch: Batch, method: MethodConfig, teacher: Teacher, base: Teacher) -> None:
        self._samples, self._total_tokens = batch.samples, batch.total_tokens
        self.learn = batch.learn
        self._method, self._teacher, self._base = method, teacher, base
        self._token_losses = locate(method.loss)
        self.replies = [(sample.prompt, sample.completion) for sample in batch.samples]

        rows = [(p, s.advantage, bool(s.teacher_prompt), s.fresh) for s in batch.samples for p in s.completion.logprobs]
        self._sampler, self._advantage, self._hinted, self._fresh = torch.tensor(rows, device=base.network.device).T
        hinted = [(one.teacher_prompt, one.completion) for one in batch.samples if one.teacher_prompt]
        teacher_states = teacher.read(hinted)
        self._teacher_states = torch.cat(teacher_states) if teacher_states else None
        # A row without a hint points at a neighbour's state, and its term is multiplied by zero.
        self._teacher_rows = (self._hinted.long().cumsum(0) - 1).clamp(min=0)
        self._base_states = torch.cat(base.read(self.replies)) if method.kl_weight else None
        forward = teacher_states and method.distillation is Distillation.forward_kl
        self._reach = self._teachers_reach() if forward else torch.ones_like(self._sampler)

        self._losses, self._student, self._pull = torch.zeros(3, len(rows), device=base.network.device)

    def loss(self, targets: Targets, student: Tensor) -> Tensor:
        """These positions' share of the step's loss."""
        rows = targets.indices
        known = self._sampler, self._advantage, self._hinted, self._fresh, self._reach
        signals = Signals(*(values[rows] for values in known))
        self._student[rows] = targets.sampled(student.detach())
        if self._teacher_states is not None and signals.hinted.any():
            signals.teacher = _resized(self._teachers_logprobs(targets), student.shape[1])
            self._pull[rows] = targets.sampled(signals.teacher) - self._student[rows]
        if self._base_states is not None:
            signals.base = self._base.logprobs(self._base_states[rows], targets)
        losses = self._token_losses(student, targets, signals, self._method) / self._total_tokens
        self._losses[rows] = losses.detach()
        return losses.sum()

    def stats(self, computed: int) -> LossStats:
        split = self._pull.split([len(sample.completion.ids) for sample in self._samples])
        pulls = [pull.tolist() if one.teacher_prompt else None for one, pull in zip(self._samples, split, strict=True)]
        gap = ((self._student - self._sampler).abs() * self._fresh).sum().item()
        return LossStats(self._losses.sum().item(), gap, computed, pulls)

    def _teachers_logprobs(self, targets: Targets) -> Tensor:
        assert self._teacher_states is not None
        return self._teacher.logprobs(self._teacher_states[self._teacher_rows[targets.indices]], targets)

    def _teachers_reach(self) -> Tensor:
        """Computes `Signals.reach`, which discounts tokens after a reply has left what the teacher would write."""
        log_ratios = -self._sampler
        for targets in self._teacher.network.targets(self.replies):
            teacher = self._teachers_logprobs(targets)
            wide_enough = _resized(teacher, max(teacher.shape[1], int(targets.columns.max()) + 1))
            log_ratios[targets.indices] += targets.sampled(wide_enough)
        replies = log_ratios.split([len(sample.completion.ids) for sample in self._samples])
        return torch.cat([ratios.cumsum(0) - ratios for ratios in replies]).clamp(max=0).exp()


def _resized(logprobs: Tensor, width: int) -> Tensor:
    """Two models with one tokenizer may pad their vocabularies to different sizes."""
    if logprobs.shape[1] == width:
        return logprobs
    return torch.nn.functional.pad(logprobs, (0, width - logprobs.shape[1]), value=-30.0).log_softmax(1)

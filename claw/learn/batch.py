"""A step's turns as flat tensors, with one row for each sampled token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from claw.config.schema import MethodConfig
from claw.learn.loss import Signals, token_losses
from claw.learn.teacher import Teacher
from claw.model.network import Reply, Targets
from claw.records import Metrics, Turn


class Batch:
    def __init__(
        self,
        chosen: Sequence[tuple[Turn, Reply | None]],  # each turn, and its hinted form
        method: MethodConfig,
        teacher: Teacher,
        base: Teacher,
        total_tokens: int,
    ) -> None:
        self._chosen, self._method, self._teacher, self._base = chosen, method, teacher, base
        self._total_tokens = total_tokens
        self.replies = [(turn.prompt_ids, turn.completion) for turn, _ in chosen]

        rows = [(p, turn.advantage or 0.0, bool(hinted)) for turn, hinted in chosen for p in turn.completion.logprobs]
        self._sampler, self._advantage, self._hinted = torch.tensor(rows, device=base.network.device).T
        taught = teacher.read([hinted for _, hinted in chosen if hinted])
        self._teacher_states = torch.cat(taught) if taught else None
        # A row without a hint points at a neighbour's state, and its term is multiplied by zero.
        self._teacher_rows = (self._hinted.long().cumsum(0) - 1).clamp(min=0)
        self._base_states = torch.cat(base.read(self.replies)) if method.kl_weight else None

        self._losses, self._student, self._pull = torch.zeros(3, len(rows), device=base.network.device)

    def loss(self, targets: Targets, student: Tensor) -> Tensor:
        """These positions' share of the step's loss."""
        rows = targets.indices
        signals = Signals(self._sampler[rows], self._advantage[rows], self._hinted[rows], teacher=None, base=None)
        self._student[rows] = targets.sampled(student.detach())
        if self._teacher_states is not None and signals.hinted.any():
            teacher = self._teacher.logprobs(self._teacher_states[self._teacher_rows[rows]], targets)
            signals.teacher = _resized(teacher, student.shape[1])
            self._pull[rows] = targets.sampled(signals.teacher) - self._student[rows]
        if self._base_states is not None:
            signals.base = self._base.logprobs(self._base_states[rows], targets)
        losses = token_losses(student, targets, signals, self._method) / self._total_tokens
        self._losses[rows] = losses.detach()
        return losses.sum()

    def finish(self, computed_tokens: int, version: int | None) -> Metrics:
        """Writes the teacher's pull onto the turns, and sums up the step."""
        lengths = [len(completion.ids) for _, completion in self.replies]
        for (turn, hinted), pull in zip(self._chosen, self._pull.split(lengths), strict=True):
            turn.pull = pull.tolist() if hinted else None
        asked = sum(len(prompt_ids) + len(completion.ids) - 1 for prompt_ids, completion in self.replies)
        gaps = zip(self.replies, (self._student - self._sampler).abs().split(lengths), strict=True)
        fresh = [gap for (_, completion), gap in gaps if version in (None, completion.version)]
        return ({"train/logprob_gap": torch.cat(fresh).mean().item()} if fresh else {}) | {
            "train/loss": self._losses.sum().item(),
            "train/token_sharing": asked / computed_tokens,
            "train/tokens_computed": computed_tokens,
        }


def _resized(logprobs: Tensor, width: int) -> Tensor:
    """Two models with one tokenizer may pad their vocabularies to different sizes."""
    if logprobs.shape[1] == width:
        return logprobs
    return torch.nn.functional.pad(logprobs, (0, width - logprobs.shape[1]), value=-30.0).log_softmax(1)

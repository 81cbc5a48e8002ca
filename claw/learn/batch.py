"""What a trainer is given and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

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

    def part(self, indices: Sequence[int]) -> "Batch":
        return replace(self, samples=[self.samples[index] for index in indices])


@dataclass
class LossStats:
    """What a backward pass measured."""

    loss: float = 0.0
    gap: float = 0.0  # in log-prob between sampler and learner, summed over the fresh tokens
    computed: int = 0  # tokens
    pulls: list[list[float] | None] = field(default_factory=list)  # `Turn.pull`, for each sample

    @classmethod
    def joined(cls, parts: Sequence["LossStats"], shares: Sequence[Sequence[int]]) -> "LossStats":
        """For a batch that was divided. Each share lists the indices of one part's samples."""
        pulls = dict(zip(chain(*shares), chain(*(part.pulls for part in parts)), strict=True))
        loss, gap, computed = (sum(getattr(part, name) for part in parts) for name in ("loss", "gap", "computed"))
        return cls(loss, gap, computed, [pulls[index] for index in sorted(pulls)])

"""Turns scored groups into an update. The learner chooses what is learned from, and a trainer does the arithmetic."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from claw.config.checks import locate
from claw.config.schema import MethodConfig, TrainConfig
from claw.errors import ClawError
from claw.learn.advantages import learning_signals
from claw.learn.batch import Batch, Sample
from claw.learn.optimizers import learning_rate
from claw.learn.teacher import with_hint
from claw.learn.trainer import Trainer
from claw.model.full_tuning import FullyTunedNetwork
from claw.model.loading import save_tokenizer
from claw.model.template import Template
from claw.records import Group, Metrics, Prompt, Turn, turns_of

SIGNAL_CASES = {(True, True): "both", (False, True): "hint_only", (True, False): "rl_only", (False, False): "neither"}


@dataclass
class PreparedBatch:
    """A batch whose advantages and teacher targets are computed."""

    turns: list[Turn]  # one for each sample
    batch: Batch
    handle: Any  # the trainer's own
    metrics: Metrics


class Learner:
    """Makes one update in two calls: `prepare`, then `update`."""

    def __init__(self, trainer: Trainer, template: Template, method: MethodConfig, train: TrainConfig) -> None:
        self.trainer, self.template, self.method, self.train = trainer, template, method, train
        self._assign_advantages, _ = map(locate, (method.advantages, method.loss))

    def prepare(self, groups: Sequence[Group], version: int) -> PreparedBatch:
        """`version` names the present weights. Some turns may come from older ones."""
        self._assign_advantages(groups, self.method)
        return self.prepare_turns(list(turns_of(groups)), version)

    def update(self, prepared: PreparedBatch, step: int) -> Metrics:
        metrics, rate = self.backward(prepared), learning_rate(self.train, step)
        norm = self.trainer.step(rate) if prepared.batch.learn else 0.0
        if not math.isfinite(norm):
            raise ClawError(f"The gradient of step {step} is not finite, and was not applied. Lower train.lr.")
        return metrics | {"train/grad_norm": norm, "train/lr": rate}

    def prepare_turns(self, turns: Sequence[Turn], version: int | None = None) -> PreparedBatch:
        """For turns that have their advantages. Those that add nothing are marked as skipped."""
        usable = [turn for turn in turns if turn.skipped is None]
        cases: Counter[str] = Counter()
        chosen = []
        for turn in usable:
            rewarded, hinted = learning_signals(turn.advantage, turn.hint, self.method)
            teacher_prompt = self._teacher_prompt(turn) if hinted else None
            cases[SIGNAL_CASES[rewarded, teacher_prompt is not None]] += 1
            if rewarded or teacher_prompt or self.method.entropy_weight or self.method.kl_weight:
                chosen.append((turn, teacher_prompt))
            else:
                turn.skipped = "no_signal"
        # With nothing to train on, one turn is still read, so that train/logprob_gap is measured.
        read = chosen or [(turn, None) for turn in turns[:1]]
        samples = []
        for turn, teacher_prompt in read:
            fresh = version in (None, turn.completion.version)
            samples.append(Sample(turn.prompt, turn.completion, turn.advantage or 0.0, teacher_prompt, fresh))
        batch = Batch(samples, sum(len(turn.completion.ids) for turn in usable) or 1, learn=bool(chosen))
        metrics: Metrics = {f"signal/{case}": cases[case] for case in SIGNAL_CASES.values()}
        return PreparedBatch([turn for turn, _ in read], batch, self.trainer.prepare(batch), metrics)

    def backward(self, prepared: PreparedBatch) -> Metrics:
        """Accumulates the gradient of the mean loss over all usable tokens."""
        samples, stats = prepared.batch.samples, self.trainer.backward(prepared.handle)
        for turn, pull in zip(prepared.turns, stats.pulls, strict=True):
            turn.pull = pull
        metrics = prepared.metrics | {"train/loss": stats.loss if prepared.batch.learn else 0.0}
        if unshared := sum(len(sample.prompt.ids) + len(sample.completion.ids) - 1 for sample in samples):
            metrics |= {"train/token_sharing": unshared / stats.computed, "train/tokens_computed": stats.computed}
        if fresh := sum(len(sample.completion.ids) for sample in samples if sample.fresh):
            metrics["train/logprob_gap"] = stats.gap / fresh
        return metrics

    def save(self, folder: Path) -> None:
        self.trainer.save(folder)
        if (model := folder / FullyTunedNetwork.folder_name).is_dir():  # so that it can be served as it is
            save_tokenizer(self.template, model)

    def load(self, folder: Path) -> None:
        self.trainer.load(folder)

    def _teacher_prompt(self, turn: Turn) -> Prompt | None:
        """The prompt with the turn's hint, if the teacher's context has room for it."""
        messages = with_hint(turn.messages, f"{self.method.hint_label}{turn.hint}")
        prompt = self.template.prompt(messages, turn.prefill, tools=turn.tools, direct=bool(turn.completion.allowed))
        return prompt if len(prompt.ids) + len(turn.completion.ids) <= self.trainer.teacher_context else None

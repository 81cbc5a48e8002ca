"""One optimiser step from one batch of turns. It chooses what is learnt from, and a trainer does the arithmetic."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from pickle import UnpicklingError

import torch

from claw.config.checks import locate
from claw.config.schema import MethodConfig, TrainConfig
from claw.errors import ClawError
from claw.learn.batch import Batch, Sample
from claw.learn.optimizers import learning_rate
from claw.learn.teacher import with_hint
from claw.learn.trainer import Trainer
from claw.model.full_tuning import FullyTunedNetwork
from claw.model.loading import save_tokenizer
from claw.model.network import Network
from claw.model.template import Template
from claw.records import Group, Ids, Metrics, Turn, turns_of

SIGNAL_CASES = {(True, True): "both", (False, True): "hint_only", (True, False): "rl_only", (False, False): "neither"}


class Learner:
    def __init__(
        self, network: Network, template: Template, method: MethodConfig, train: TrainConfig, trainer: Trainer
    ) -> None:
        self.network, self.template, self.method, self.train, self.trainer = network, template, method, train, trainer
        self._assign_advantages, _ = map(locate, (method.advantages, method.loss))

    def learn(self, groups: Sequence[Group], step: int, version: int) -> Metrics:
        self._assign_advantages(groups, self.method)
        return self.update(list(turns_of(groups)), step, version)

    def update(self, turns: Sequence[Turn], step: int, version: int | None = None) -> Metrics:
        """`version` names the present weights, if some turns may come from older ones."""
        metrics, rate = self.backward(turns, version), learning_rate(self.train, step)
        norm = self.trainer.step(rate) if any(turn.skipped is None for turn in turns) else 0.0
        if not math.isfinite(norm):
            raise ClawError(f"The gradient of step {step} is not finite, and was not applied. Lower train.lr.")
        return metrics | {"train/grad_norm": norm, "train/lr": rate}

    def backward(self, turns: Sequence[Turn], version: int | None = None) -> Metrics:
        """Accumulates the gradient of the mean loss over all usable tokens. Marks the turns that add nothing."""
        usable = [turn for turn in turns if turn.skipped is None]
        cases: Counter[str] = Counter()
        chosen = []
        for turn in usable:
            rewarded, hinted = bool(self.method.rl_weight and turn.advantage), self._hinted(turn)
            cases[SIGNAL_CASES[rewarded, hinted is not None]] += 1
            if rewarded or hinted or self.method.entropy_weight or self.method.kl_weight:
                chosen.append((turn, hinted))
            else:
                turn.skipped = "no_signal"
        metrics: Metrics = {f"signal/{case}": cases[case] for case in SIGNAL_CASES.values()} | {"train/loss": 0.0}
        # With nothing to train on, one turn is still read, so that the gap to the sampler stays in view.
        if not (measured := chosen or [(turn, None) for turn in turns[:1]]):
            return metrics
        samples = [
            Sample(
                turn.prompt_ids,
                turn.completion,
                turn.advantage or 0.0,
                hinted,
                version in (None, turn.completion.version),
            )
            for turn, hinted in measured
        ]
        tally = self.trainer.backward(
            Batch(samples, sum(len(turn.completion.ids) for turn in usable) or 1, bool(chosen))
        )
        for (turn, _), pull in zip(measured, tally.pulls, strict=True):
            turn.pull = pull
        asked = sum(len(sample.prompt_ids) + len(sample.completion.ids) - 1 for sample in samples)
        fresh = sum(len(sample.completion.ids) for sample in samples if sample.fresh)
        metrics |= {"train/token_sharing": asked / tally.computed, "train/tokens_computed": tally.computed}
        return (
            metrics
            | {"train/loss": tally.loss if chosen else 0.0}
            | ({"train/logprob_gap": tally.gap / fresh} if fresh else {})
        )

    def _hinted(self, turn: Turn) -> Ids | None:
        """The teacher's prompt, if there is a hint and room for it."""
        if not (self.method.opd_weight and turn.hint):
            return None
        messages = with_hint(turn.messages, self.method.hint_label + turn.hint)
        chosen = turn.completion.allowed is not None
        prompt_ids = self.template.prompt_ids(messages, turn.prefill, tools=turn.tools, direct=chosen)
        return prompt_ids if len(prompt_ids) + len(turn.completion.ids) <= self.trainer.teacher_context else None

    def save(self, folder: Path) -> None:
        self.network.save_weights(weights := folder / self.network.folder_name)
        if isinstance(self.network, FullyTunedNetwork):  # so that it can be served as it is
            save_tokenizer(self.template, weights)
        torch.save(self.trainer.state_dict(), folder / "learner.pt")

    def load(self, folder: Path) -> None:
        self.network.load_weights(folder / self.network.folder_name)
        try:
            stored = torch.load(folder / "learner.pt", map_location="cpu", weights_only=True)
        except UnpicklingError as error:
            raise ClawError(f"{folder / 'learner.pt'} holds more than tensors, so it is not loaded.") from error
        self.trainer.load_state_dict(stored)

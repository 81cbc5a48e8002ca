"""One optimiser step from one batch of turns."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from claw.config.schema import MethodConfig, TrainConfig
from claw.errors import ClawError
from claw.learn.batch import Batch
from claw.learn.optimizers import learning_rate, make_optimizer
from claw.learn.teacher import Teacher, with_hint
from claw.model.network import Network, Reply
from claw.model.template import Template
from claw.records import Metrics, Turn

SIGNAL_CASES = {(True, True): "both", (False, True): "hint_only", (True, False): "rl_only", (False, False): "neither"}


class Learner:
    def __init__(
        self, network: Network, template: Template, method: MethodConfig, train: TrainConfig, teacher: Network | None
    ) -> None:
        self.network, self.template, self.method, self.train = network, template, method, train
        self.base = Teacher(network)
        self.teacher = Teacher(teacher or network)
        self.parameters = network.trainable()
        self.optimizer = make_optimizer(self.parameters, train)

    def update(self, turns: Sequence[Turn], step: int, version: int | None = None) -> Metrics:
        """`version` names the present weights, if some turns may come from older ones."""
        metrics = self.backward(turns, version)
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, self.train.max_grad_norm, foreach=True).item()
        if not math.isfinite(norm):
            raise ClawError(f"The gradient of step {step} is not finite, and was not applied. Lower train.lr.")
        rate = self.optimizer.param_groups[0]["lr"] = learning_rate(self.train, step)
        self.optimizer.step()  # leaves alone all parameters without a gradient
        self.optimizer.zero_grad()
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
        if measured := chosen or [(turn, None) for turn in turns[:1]]:
            total_tokens = sum(len(turn.completion.ids) for turn in usable) or 1
            batch = Batch(measured, self.method, self.teacher, self.base, total_tokens)
            with torch.set_grad_enabled(bool(chosen)):
                computed = self.network.score(batch.replies, batch.loss)
            metrics |= batch.finish(computed, version) | ({} if chosen else {"train/loss": 0.0})
        return metrics

    def _hinted(self, turn: Turn) -> Reply | None:
        """The sampled ids after the teacher's prompt, if there is a hint and room for it."""
        if not (self.method.opd_weight and turn.hint):
            return None
        messages = with_hint(turn.messages, self.method.hint_label + turn.hint)
        prompt_ids = self.template.prompt_ids(messages, turn.prefill, tools=turn.tools)
        fits = len(prompt_ids) + len(turn.completion.ids) <= self.teacher.network.context_tokens
        return (prompt_ids, turn.completion) if fits else None

    def save(self, folder: Path) -> None:
        self.network.save_adapter(folder / "adapter")
        torch.save({name: part.state_dict() for name, part in self._parts().items()}, folder / "learner.pt")

    def load(self, folder: Path) -> None:
        self.network.load_adapter(folder / "adapter")
        stored = torch.load(folder / "learner.pt", map_location="cpu", weights_only=True)
        for name, part in self._parts().items():
            part.load_state_dict(stored[name])

    def _parts(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "teacher": self.teacher, "base": self.base}

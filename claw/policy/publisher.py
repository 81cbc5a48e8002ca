"""Publishes each version of the weights, and checks that the engine really serves it."""

from dataclasses import replace

import torch
from torch import Tensor

from claw.errors import ClawError
from claw.model.network import Weights
from claw.policy.engine import Engine, Request
from claw.records import Ids, Prompt

PROBE_TEMPERATURE = 0.7  # not 1, so that an engine whose log-probs ignore temperature is caught
# The mean gap that rounding explains, and the mean change that it cannot hide.
MAX_GAP = {torch.float32: 2e-3, torch.bfloat16: 0.25}
VISIBLE_CHANGE = {torch.float32: 2e-4, torch.bfloat16: 0.05}


class Publisher:
    """Syncs weights to the engine, and compares log-probs on a probe, since an update may leave the tokens alone."""

    def __init__(self, engine: Engine, weights: Weights, probe_ids: Ids) -> None:
        self._engine, self._weights = engine, weights
        prompts = (Prompt(probe_ids[: end + 1]) for end in range(len(probe_ids)))
        self._probes = [Request(prompt, PROBE_TEMPERATURE, 1, seed) for seed, prompt in enumerate(prompts)]
        self._last: dict[int, tuple[int, object, Tensor]] = {}  # each replica's last change

    def publish(self, version: int) -> None:
        self._engine.publish(version)
        for replica in range(self._engine.replicas):
            self._check(version, replica)

    def serve(self, version: int) -> None:
        self._engine.serve(version)

    def _check(self, version: int, replica: int) -> None:
        probes = [replace(probe, version=version, replica=replica) for probe in self._probes]
        completions, last = self._engine.generate(probes), self._last.get(replica)
        served = torch.tensor([completion.logprobs[0] for completion in completions])
        prompts = (probe.prompt for probe in probes)
        expected = self._weights.sampled_logprobs(list(zip(prompts, completions, strict=True)))
        gap = (served - expected).abs().mean().item()
        answers = [(completion.ids, completion.logprobs) for completion in completions]
        same = last is not None and last[1] == answers
        # In bf16 small updates hide inside the tolerance, but unchanged answers reveal a stale engine.
        moved = (expected - last[2]).abs().mean().item() if last and same else 0
        if not gap <= MAX_GAP[self._weights.dtype] or moved > VISIBLE_CHANGE[self._weights.dtype]:
            before = f"It may still serve version {last[0]}. " if last else ""
            raise ClawError(
                f"The engine accepted version {version}, but its log-probs are {gap:.2g} from the learner's. {before}"
                "A server of your own needs the same model and dtype, and --logprobs-mode processed_logprobs."
            )
        if not same:
            self._last[replica] = version, answers, expected

"""Compares a new version with the served one, on prompts that are never trained on."""

from collections import Counter
from typing import NamedTuple

from claw.config.schema import SamplingConfig
from claw.config.sources import GateConfig
from claw.errors import ClawError
from claw.model.network import Weights
from claw.policy.policy import Call, Policy
from claw.records import Metrics, Turn, user_message
from claw.rewards.text import is_degenerate


class GateResult(NamedTuple):
    passed: bool
    detail: str
    metrics: Metrics


class Gate:
    """Rejects a version that drifts too far, or whose replies degenerate."""

    def __init__(self, config: GateConfig, policy: Policy, weights: Weights, temperature: float) -> None:
        self._config, self._policy, self._weights = config, policy, weights
        self._sampling = SamplingConfig(temperature, config.reply_tokens)
        self._calls = [Call([user_message(text)], seed) for seed, text in enumerate(config.prompts)]
        self._replies: dict[int, list[Turn]] = {}

    def check(self, candidate: int, served: int) -> GateResult:
        """Call it while the learner holds the candidate's weights."""
        if not self._calls:
            return GateResult(True, "Not checked: env.gate.prompts is empty.", {})
        served_replies = self._replies.get(served) or self._generate(served)
        self._replies = {served: served_replies, candidate: self._generate(candidate)}
        drift = self._drift(served_replies)
        before, now = (_degenerate_share(self._replies[version]) for version in (served, candidate))
        # The limit is not relative to the served version, or a slow decay would pass step by step.
        faults = {
            "It drifts too far. ": not drift <= self._config.max_drift_nats,
            "Its replies degenerate. ": now > max(before, self._config.max_degenerate_share),
        }
        detail = "".join(filter(faults.get, faults)) + f"Drift {drift:.2g} nats a token; {now:.0%} degenerate."
        return GateResult(not any(faults.values()), detail, {"gate/drift": drift, "gate/degenerate_share": now})

    def _generate(self, version: int) -> list[Turn]:
        turns = [turn for turn in self._policy.reply(self._calls, self._sampling, version) if isinstance(turn, Turn)]
        if len(turns) < len(self._calls):
            raise ClawError("One of env.gate.prompts does not fit the model's context. Shorten it.")
        return turns

    def _drift(self, turns: list[Turn]) -> float:
        """KL(served || candidate) for each token of the served version's replies, by the k3 estimator."""
        new = self._weights.sampled_logprobs([(turn.prompt, turn.completion) for turn in turns])
        gap = (new - new.new_tensor([p for turn in turns for p in turn.completion.logprobs])).clamp(-20, 20)
        return (gap.exp() - 1 - gap).mean().item()


def _degenerate_share(turns: list[Turn]) -> float:
    """The same reply to different prompts counts as degenerate too."""
    seen = Counter(turn.reply for turn in turns)
    return sum(is_degenerate(turn.reply) or seen[turn.reply] > 1 for turn in turns) / len(turns)

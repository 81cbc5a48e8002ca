"""A judge too small to reason. It sees a few examples, and is read from its probabilities for three labels.

Shown a decent reply, such a model overlooks the complaint about it. Shown only the next state, it misses a change of
topic. So it reads each case in several views, and their log-probs are averaged.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from claw.config.schema import number
from claw.errors import ClawError
from claw.policy.engine import BASE, Request, Token
from claw.policy.policy import Policy
from claw.records import Ids, Message
from claw.rewards.cases import Case, JudgeError, Ruling, shorten
from claw.rewards.models import LocalModel

VERDICTS = {"good": 1, "bad": -1, "neutral": 0}

Logprobs = dict[str, float]  # of good, bad and neutral


@dataclass
class View:
    instructions: str = ""
    case: str = ""
    prefill: str = ""
    words: list[str] = field(default_factory=list)  # for good, bad and neutral


@dataclass
class LabelPrompt:
    min_probability: float = number(0.36, at_least=0, at_most=1)  # a less likely label is an abstention
    context_chars: int = number(50, at_least=0)  # of the request and of the reply; more only distracts a small model
    views: dict[str, View] = field(default_factory=dict)
    biases: dict[str, float] = field(default_factory=dict)  # added to a label's log-prob
    biases_for: str | None = None  # the model that they were fitted to; None is any
    examples: list[list[str]] = field(default_factory=list)  # a case's four texts, and its label


class LabelReader:
    def __init__(self, model: LocalModel, prompt: LabelPrompt) -> None:
        for example in prompt.examples:
            if len(example) != len(Case._fields) + 1 or example[-1] not in VERDICTS:
                shape = f"[{', '.join(Case._fields)}, {' or '.join(VERDICTS)}]"
                raise ClawError(f"Each of reward.labels.examples is {shape}, not {example}.")
        self._viewers = [Viewer(model.policy, view, prompt) for view in prompt.views.values()]
        self._biases = prompt.biases if prompt.biases_for in (None, model.path) else {}
        self._prompt = prompt

    def rule(self, cases: Sequence[Case]) -> list[Ruling | JudgeError]:
        return [self._ruling(case, seen) for case, seen in zip(cases, self.logprobs(cases), strict=True)]

    def logprobs(self, cases: Sequence[Case]) -> list[tuple[Logprobs, ...]]:
        """For each case, in each view."""
        return list(zip(*(viewer.read(cases) for viewer in self._viewers), strict=True))

    def _ruling(self, case: Case, seen: Sequence[Logprobs]) -> Ruling | JudgeError:
        if not all(seen):
            return JudgeError("The case does not fit its context. Lower reward.max_chars.")
        weights = {name: math.exp(fmean(one[name] for one in seen) + self._biases.get(name, 0)) for name in VERDICTS}
        label = max(weights, key=weights.__getitem__)
        verdict = VERDICTS[label] if weights[label] >= self._prompt.min_probability * sum(weights.values()) else 0
        # It cannot write a hint, so the complaint itself is one.
        return Ruling(verdict, [VERDICTS[label]], case.next_state if verdict < 0 else None)


class Viewer:
    def __init__(self, policy: Policy, view: View, prompt: LabelPrompt) -> None:
        self._policy, self._view, self._context_chars = policy, view, prompt.context_chars
        words = dict(zip(VERDICTS, (" " * bool(view.prefill) + word for word in view.words), strict=False))
        self._labels = {policy.template.encode(word)[0]: label for label, word in words.items() if word}
        if len(self._labels) != len(VERDICTS):
            raise ClawError("Each of reward.labels.views needs three words, and each word its own first token.")
        self._shots: list[Message] = [{"role": "system", "content": view.instructions}]
        for *texts, label in prompt.examples:
            self._shots += self._asking(Case(*texts)), {"role": "assistant", "content": view.prefill + words[label]}

    def read(self, cases: Sequence[Case]) -> list[Logprobs]:
        """A case that is too long gets none."""
        heard: list[list[Token]] = [[] for _ in cases]
        allowed = tuple(self._labels)
        requests = [
            Request(ids, 1.0, 1, 0, allowed=allowed, version=BASE, listener=tokens.append, alternatives=len(allowed))
            for ids, tokens in zip(map(self._prompt_ids, cases), heard, strict=True)
            if len(ids) < self._policy.context_tokens
        ]
        self._policy.engine.generate(requests)
        return [{self._labels[id_]: p for token in tokens for id_, p in token.alternatives} for tokens in heard]

    def _prompt_ids(self, case: Case) -> Ids:
        return self._policy.template.prompt_ids([*self._shots, self._asking(case)], self._view.prefill)

    def _asking(self, case: Case) -> Message:
        limit = self._context_chars
        brief = case._replace(request=shorten(case.request, limit), reply=shorten(case.reply, limit))
        return {"role": "user", "content": brief.fill(self._view.case)}

"""A judge too small to reason. It sees a few examples, and is read from its probabilities for the labels."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from claw.config.schema import number
from claw.errors import ClawError
from claw.policy.engine import BASE, Request, Token
from claw.records import Ids, Message
from claw.rewards.cases import Case, JudgeError, Ruling, shorten
from claw.rewards.models import LocalModel


@dataclass
class LabelPrompt:
    min_probability: float = number(0.36, at_least=0, at_most=1)  # a less likely label is an abstention
    context_chars: int = number(50, at_least=0)  # of the request and of the reply; more only distracts a small model
    instructions: str = ""
    case: str = ""
    prefill: str = ""
    verdicts: dict[str, int] = field(default_factory=dict)  # for each label
    biases: dict[str, float] = field(default_factory=dict)  # added to a label's log-prob
    biases_for: str | None = None  # the model that they were fitted to; None is any
    examples: list[list[str]] = field(default_factory=list)  # a case's four texts, and its label


class LabelReader:
    def __init__(self, model: LocalModel, prompt: LabelPrompt) -> None:
        self._policy, self._prompt = model.policy, prompt
        space = " " if prompt.prefill else ""
        self._labels = {self._policy.template.encode(space + label)[0]: label for label in prompt.verdicts}
        if len(self._labels) < len(prompt.verdicts) or not {*prompt.verdicts.values()} <= {-1, 0, 1}:
            raise ClawError("In reward.labels.verdicts, each label needs its own first token, and -1, 0 or 1.")
        self._biases = prompt.biases if prompt.biases_for in (None, model.path) else {}
        self._shots: list[Message] = [{"role": "system", "content": prompt.instructions}]
        for example in prompt.examples:
            if len(example) != len(Case._fields) + 1:
                raise ClawError(f"Each of reward.labels.examples is [{', '.join(Case._fields)}, label], not {example}.")
            self._shots.append({"role": "user", "content": Case(*example[:-1]).fill(prompt.case)})
            self._shots.append({"role": "assistant", "content": prompt.prefill + space + example[-1]})

    def rule(self, cases: Sequence[Case]) -> list[Ruling | JudgeError]:
        return [self._ruling(case, chances) for case, chances in zip(cases, self.chances(cases), strict=True)]

    def chances(self, cases: Sequence[Case]) -> list[dict[int, float]]:
        """Each verdict's probability, or none for a case that is too long."""
        heard: list[list[Token]] = [[] for _ in cases]
        allowed = tuple(self._labels)
        requests = [
            Request(ids, 1.0, 1, 0, allowed=allowed, version=BASE, listener=tokens.append, alternatives=len(allowed))
            for ids, tokens in zip(map(self._prompt_ids, cases), heard, strict=True)
            if len(ids) < self._policy.context_tokens
        ]
        self._policy.engine.generate(requests)
        return [self._by_verdict(tokens[0]) if tokens else {} for tokens in heard]

    def _by_verdict(self, token: Token) -> dict[int, float]:
        weights: dict[int, float] = defaultdict(float)
        for id_, logprob in token.alternatives:
            label = self._labels[id_]
            weights[self._prompt.verdicts[label]] += math.exp(logprob + self._biases.get(label, 0.0))
        return {verdict: weight / sum(weights.values()) for verdict, weight in weights.items()}

    def _prompt_ids(self, case: Case) -> Ids:
        limit = self._prompt.context_chars
        brief = case._replace(request=shorten(case.request, limit), reply=shorten(case.reply, limit))
        messages = [*self._shots, {"role": "user", "content": brief.fill(self._prompt.case)}]
        return self._policy.template.prompt_ids(messages, self._prompt.prefill)

    def _ruling(self, case: Case, chances: dict[int, float]) -> Ruling | JudgeError:
        if not chances:
            return JudgeError("The case does not fit its context. Lower reward.max_chars.")
        likeliest = max(chances, key=chances.__getitem__)
        verdict = likeliest if chances[likeliest] >= self._prompt.min_probability else 0
        # It cannot write a hint, so the complaint itself is one.
        return Ruling(verdict, [likeliest], case.next_state if verdict < 0 else None)

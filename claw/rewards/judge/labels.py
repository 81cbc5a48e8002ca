"""A judge too small to reason. It sees a few examples, and is read from its probabilities for the labels.

Those come from its own output head, or from one that was fitted to labelled cases for this model and this prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from claw.config.schema import number
from claw.errors import ClawError
from claw.records import Message
from claw.rewards.judge.head import load_head
from claw.rewards.judge.model import LocalModel
from claw.rewards.judge.prompts import Case, Judgement, shorten
from claw.runtime.calls import CallError
from claw.seeds import derive_seed

DEFAULT_HEAD = Path(__file__).with_name("label_head.safetensors")


@dataclass
class LabelPrompt:
    """The `reward.labels` settings."""

    min_probability: float = number(0.5, at_least=0, at_most=1)  # a less likely verdict becomes 0
    context_chars: int = number(50, at_least=0)  # of the request and of the reply; more only distracts a small model
    instructions: str = ""  # the system prompt
    case: str = ""  # may hold `{request}`, `{reply}`, `{role}` and `{next_state}`
    prefill: str = ""  # the words before the label
    verdicts: dict[str, int] = field(default_factory=dict)  # each label's verdict
    examples: list[list[str]] = field(default_factory=list)  # each is [request, reply, role, next_state, label]
    head: str | None = None  # a file from scripts/check-judge. null is claw's own, where it fits


class LabelReader:
    """Reads verdicts from a model's probabilities for a few labels."""

    def __init__(self, model: LocalModel, prompt: LabelPrompt) -> None:
        self._model, self._prompt = model, prompt
        space = " " if prompt.prefill else ""
        self._labels = tuple(model.template.encode(space + label)[0] for label in prompt.verdicts)
        if len({*self._labels}) < len(self._labels) or not {*prompt.verdicts.values()} <= {-1, 0, 1}:
            raise ClawError("In reward.labels.verdicts, each label needs its own first token, and -1, 0 or 1.")
        self._examples: list[Message] = [{"role": "system", "content": prompt.instructions}]
        for example in prompt.examples:
            if len(example) != len(Case._fields) + 1:
                raise ClawError(f"Each of reward.labels.examples is [{', '.join(Case._fields)}, label], not {example}.")
            self._examples.append(self._message(Case(*example[:-1])))
            self._examples.append({"role": "assistant", "content": prompt.prefill + space + example[-1]})
        fingerprint = derive_seed(self._examples, prompt.case, prompt.context_chars, prompt.verdicts)
        self.identity = {"model": model.path, "prompt": str(fingerprint)}
        self._head = load_head(prompt.head, DEFAULT_HEAD, self.identity)

    def judge(self, cases: Sequence[Case]) -> list[Judgement | CallError]:
        """A complaint in the request may be taken for feedback, so a user's bad verdict is read again without it."""
        judgements = self._read(cases)
        bad = [at for at, one in enumerate(judgements) if isinstance(one, Judgement) and one.verdict < 0]
        doubtful = [at for at in bad if cases[at].role == "user"]
        for at, again in zip(doubtful, self._read([cases[at]._replace(request="") for at in doubtful]), strict=True):
            judgements[at] = again
        return judgements

    def states(self, cases: Sequence[Case]) -> list[Tensor | None]:
        return self._model.states(([*self._examples, self._message(case)] for case in cases), self._prompt.prefill)

    def _read(self, cases: Sequence[Case]) -> list[Judgement | CallError]:
        return [self._judgement(case, state) for case, state in zip(cases, self.states(cases), strict=True)]

    def _message(self, case: Case) -> Message:
        limit = self._prompt.context_chars
        brief = case._replace(request=shorten(case.request, limit), reply=shorten(case.reply, limit))
        return {"role": "user", "content": brief.fill(self._prompt.case)}

    def _judgement(self, case: Case, state: Tensor | None) -> Judgement | CallError:
        if state is None:
            return CallError("The case does not fit its context. Lower reward.max_chars.")
        shares = self._head.probabilities(state) if self._head else self._model.probabilities(state, self._labels)
        totals = dict.fromkeys(self._prompt.verdicts.values(), 0.0)
        for verdict, share in zip(self._prompt.verdicts.values(), shares, strict=True):
            totals[verdict] += share
        likeliest = max(totals, key=totals.__getitem__)
        verdict = likeliest if totals[likeliest] >= self._prompt.min_probability else 0
        # It cannot write a hint, so the complaint itself is one.
        return Judgement(verdict, [likeliest], case.next_state if verdict < 0 else None)

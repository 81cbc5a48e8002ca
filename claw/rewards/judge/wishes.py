"""Tells a user's standing wish, such as "no lists, please", from a one-off correction and from all else.

A small policy seldom follows a complaint as it was typed, so the wish is also put as a plain instruction. A judge in
words writes that. A small one would get it backwards, so its head picks a stock instruction for the common wishes.
Words that name something else, such as a number, are kept as they are. If their keywords say the opposite, one of the
two readings is wrong, and they make no lesson.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from torch import Tensor

from claw.config.schema import SamplingConfig, number
from claw.errors import ClawError
from claw.records import Message, user_message
from claw.rewards.judge.claims import claims, contradict, stands_for
from claw.rewards.judge.head import load_head
from claw.rewards.judge.model import JudgeScorer, Question
from claw.rewards.judge.prompts import fill, last_box, last_hint, shorten
from claw.rewards.scorer import Remark, Topic, Wish
from claw.runtime.calls import CallError
from claw.seeds import derive_seed

log = logging.getLogger(__name__)

DEFAULT_HEAD = Path(__file__).with_name("wish_head.safetensors")
NONE = "none"
REQUEST_CHARS = 120  # enough to tell a piece of work from a question
REWORDING = SamplingConfig(temperature=0, max_tokens=16)


@dataclass
class WishPrompt:
    """The `reward.wishes` settings."""

    instructions: str = ""  # the system prompt of a judge in words
    case: str = ""  # what a judge with a head reads; holds `{words}`, and may hold `{request}`
    prefill: str = ""  # the start of its reply, after which its state is read
    kinds: dict[str, list[str]] = field(default_factory=dict)  # common wishes by name, each [topic, instruction]
    languages: list[list[str]] = field(default_factory=list)  # examples, each [a wish for a language, its instruction]
    min_probability: float = number(0.7, at_least=0, at_most=1)  # a less likely wish is none
    head: str | None = None  # a file from scripts/check-judge. null is claw's own, where it fits


class WishReader:
    """A small judge's own answers are too often wrong, so without a fitted head it finds no wishes."""

    def __init__(self, judge: JudgeScorer, prompt: WishPrompt) -> None:
        self._judge, self._prompt, self._model = judge, prompt, judge.label_model
        fill(prompt.case, words="", request="")  # a mistaken prompt is found now
        try:
            self._stock = {name: Wish(Topic(topic), text) for name, (topic, text) in prompt.kinds.items()}
            self._examples = [(user_message(said), text) for said, text in prompt.languages]
        except ValueError as error:
            raise ClawError(
                f"In reward.wishes, a kind is [topic, instruction] and an example is a pair: {error}."
            ) from error
        self.topics = {topic.value: topic for topic in Topic} | {name: one.topic for name, one in self._stock.items()}
        self.labels = [NONE, *self.topics]  # in the head's order
        fingerprint = derive_seed(prompt.case, prompt.prefill, self.labels)
        self.identity = {"model": self._model.path if self._model else "", "prompt": str(fingerprint)}
        self._head = load_head(prompt.head, DEFAULT_HEAD, self.identity) if self._model else None
        self.usable = bool(self._head if self._model else prompt.instructions)

    def read(self, remarks: Sequence[Remark]) -> list[Wish | None]:
        if not self.usable:
            return [None] * len(remarks)
        if self._head:
            pairs = zip(remarks, self._probabilities(remarks), strict=True)
            return [self._wish(one.words, self._own_label(one, chances)) for one, chances in pairs]
        answers = self._judge.ask(map(self._question, remarks))
        for error in (one for one in answers if isinstance(one, CallError)):
            log.warning("The judge could not look for a wish in a message, so it makes no lesson. %s", error)
        return [None if isinstance(one, CallError) else one for one in answers]

    def states(self, remarks: Sequence[Remark]) -> list[Tensor | None]:
        assert self._model
        cases = (fill(self._prompt.case, words=one.words, request=_request(one)) for one in remarks)
        return self._model.states(([user_message(case)] for case in cases), self._prompt.prefill)

    def label(self, probabilities: Sequence[float]) -> str:
        """A kind if it is likely within its topic, and else the topic."""
        shares = dict(zip(self.labels, probabilities, strict=True))
        if 1 - shares.pop(NONE) < self._prompt.min_probability:
            return NONE
        totals = {topic: sum(share for name, share in shares.items() if self.topics[name] is topic) for topic in Topic}
        topic = max(totals, key=totals.__getitem__)
        best = max((name for name in shares if self.topics[name] is topic), key=shares.__getitem__)
        return best if shares[best] >= self._prompt.min_probability * totals[topic] else topic.value

    def _probabilities(self, remarks: Sequence[Remark]) -> list[list[float]]:
        """Of each label. A remark that does not fit the judge's context has no wish."""
        assert self._head
        no_wish = [float(label == NONE) for label in self.labels]
        return [no_wish if state is None else self._head.probabilities(state) for state in self.states(remarks)]

    def _own_label(self, remark: Remark, probabilities: Sequence[float]) -> str:
        """The head also finds a wish that is in the request, so after a complaint the words are read by themselves."""
        label = self.label(probabilities)
        if label == NONE or not remark.request:
            return label
        of_request, of_words = self._probabilities([Remark(_request(remark)), Remark(remark.words)])
        follows_complaint = of_request[self.labels.index(NONE)] < 0.5
        return self.label(of_words) if follows_complaint else label

    def _wish(self, text: str, label: str) -> Wish | None:
        if label == NONE:
            return None
        own = Wish(self.topics[label], text)
        plain = Wish(Topic.language, self._reworded(text)) if label == Topic.language else self._stock.get(label, own)
        if contradict(claims(plain.instruction), claims(text)):
            return None
        return plain if stands_for(plain.instruction, text) else own

    def _reworded(self, text: str) -> str:
        assert self._model
        messages: list[Message] = [{"role": "system", "content": "Turn the user's complaint into a short instruction."}]
        for said, instruction in self._examples:
            messages += said, {"role": "assistant", "content": instruction}
        return self._model.ask([*messages, user_message(text)], REWORDING, 0).strip() or text

    def _question(self, remark: Remark) -> Question:
        case = f"<message>{remark.words}</message>\n<request>{_request(remark)}</request>"
        messages: list[Message] = [{"role": "system", "content": self._prompt.instructions}, user_message(case)]
        return Question(messages, partial(_read_answer, remark.words), remark, (0, 0.6))


def _request(remark: Remark) -> str:
    return shorten(remark.request, REQUEST_CHARS)


def _read_answer(words: str, answer: str) -> Wish | None:
    if (said := last_box(answer).lower()) != NONE and said not in list(Topic):
        raise CallError(f"Its answer ended with no topic in a box: {answer[-80:]!r}")
    return None if said == NONE else Wish(Topic(said), last_hint(answer) or words)

"""How well replies meet a criterion, from 0 to 1: each alone, or all in a list."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from string import ascii_uppercase
from typing import Any, NamedTuple

from claw.config.schema import SamplingConfig
from claw.errors import ClawError
from claw.records import Message
from claw.rewards.answers import last_box
from claw.rewards.cases import fill
from claw.rewards.models import JudgeSettings, LocalModel, RemoteModel
from claw.seeds import derive_seed
from claw.services.http.calls import CallError, insist

GRADES = {str(grade): (grade - 1) / 4 for grade in range(1, 6)}
TOO_LONG = "The replies do not fit its context. Lower reward.max_chars."

Grade = float | CallError


class Contest(NamedTuple):
    request: str
    replies: list[str]


@dataclass
class GradePrompts:
    relevance: str = ""  # the criterion
    grade: str = ""
    rank: str = ""
    yes_or_no: str = ""
    pick: str = ""
    examples: list[list[str]] = field(default_factory=list)  # a request, a reply, a criterion, and Yes or No

    def __post_init__(self) -> None:
        for prompt in (self.grade, self.yes_or_no):
            fill(prompt, request="", reply="", criterion="")
        for prompt in (self.rank, self.pick):
            fill(prompt, request="", replies="", criterion="")


class Grader(ABC):
    def grade(self, contests: Sequence[Contest], criterion: str) -> list[list[Grade]]:
        grades = iter(self._grade([(one.request, reply) for one in contests for reply in one.replies], criterion))
        return [[next(grades) for _ in one.replies] for one in contests]

    def rank(self, contests: Sequence[Contest], criterion: str) -> list[list[Grade]]:
        """Judges favour a place in the list, so it is shuffled. The best gets 1 and the worst 0."""
        if any(len(one.replies) > len(ascii_uppercase) for one in contests):
            raise ClawError(f"A list holds {len(ascii_uppercase)} replies. Use reward.mode=pointwise.")
        places = [random.Random(derive_seed(c)).sample(range(len(c.replies)), len(c.replies)) for c in contests]
        lists = [
            Contest(one.request, [one.replies[index] for index in shown])
            for one, shown in zip(contests, places, strict=True)
        ]
        orders = self._order(lists, criterion)
        # Where a list fails, as by its length, each reply is graded alone and so costs only itself.
        failed = [contest for contest, order in zip(contests, orders, strict=True) if isinstance(order, CallError)]
        alone = iter(self.grade(failed, criterion))
        return [
            next(alone) if isinstance(order, CallError) else _by_rank(order, shown)
            for order, shown in zip(orders, places, strict=True)
        ]

    @abstractmethod
    def _grade(self, exchanges: Sequence[tuple[str, str]], criterion: str) -> list[Grade]: ...

    @abstractmethod
    def _order(self, contests: Sequence[Contest], criterion: str) -> list[list[int] | CallError]:
        """The places in each list, best first."""


@dataclass
class WordGrader(Grader):
    model: LocalModel | RemoteModel
    prompts: GradePrompts
    settings: JudgeSettings

    def _grade(self, exchanges: Sequence[tuple[str, str]], criterion: str) -> list[Grade]:
        prompts = (fill(self.prompts.grade, request=q, reply=a, criterion=criterion) for q, a in exchanges)
        return self._ask([(prompt, GRADES.get) for prompt in prompts])

    def _order(self, contests: Sequence[Contest], criterion: str) -> list[list[int] | CallError]:
        def reader(count: int) -> Callable[[str], list[int] | None]:
            def read(said: str) -> list[int] | None:
                order = [ascii_uppercase.find(letter) for letter in said if letter.isupper()]
                return order if sorted(order) == list(range(count)) else None

            return read

        return self._ask([(_listing(self.prompts.rank, one, criterion), reader(len(one.replies))) for one in contests])

    def _ask(self, questions: Sequence[tuple[str, Callable[[str], Any]]]) -> list[Any]:
        def ask(prompt: str, read: Callable[[str], Any], attempt: int) -> Any:
            sampling = SamplingConfig(0.6 if attempt else 0, self.settings.max_tokens)
            text = self.model.ask([_user(prompt)], sampling, derive_seed(prompt, attempt))
            if (answer := read(last_box(text))) is None:
                raise CallError(f"Its answer ended with no box that could be read: {text[-80:]!r}")
            return answer

        with ThreadPoolExecutor(self.settings.parallel) as threads:
            return list(threads.map(lambda one: insist(partial(ask, *one), self.settings.retries), questions))


@dataclass
class LabelGrader(Grader):
    """For a judge too small to reason: its probability of Yes, or of each letter."""

    model: LocalModel
    prompts: GradePrompts

    def _grade(self, exchanges: Sequence[tuple[str, str]], criterion: str) -> list[Grade]:
        def asking(request: str, reply: str, criterion: str) -> Message:
            return _user(fill(self.prompts.yes_or_no, request=request, reply=reply, criterion=criterion))

        shots: list[Message] = []
        for *texts, answer in self.prompts.examples:
            shots += asking(*texts), {"role": "assistant", "content": answer}
        weighed = self._weigh([[*shots, asking(*exchange, criterion)] for exchange in exchanges], ["Yes", "No"])
        return [chances[0] if chances else CallError(TOO_LONG) for chances in weighed]

    def _order(self, contests: Sequence[Contest], criterion: str) -> list[list[int] | CallError]:
        letters = ascii_uppercase[: max((len(one.replies) for one in contests), default=0)]
        weighed = self._weigh([[_user(_listing(self.prompts.pick, one, criterion))] for one in contests], letters)
        return [
            sorted(range(len(one.replies)), key=chances.__getitem__, reverse=True) if chances else CallError(TOO_LONG)
            for one, chances in zip(contests, weighed, strict=True)
        ]

    def _weigh(self, conversations: Sequence[list[Message]], words: Sequence[str]) -> list[list[float]]:
        model = self.model
        labels = tuple(model.template.encode(word)[0] for word in words)
        states = model.states([model.template.prompt_ids(messages, direct=True) for messages in conversations])
        return [[] if state is None else model.chances(state, labels) for state in states]


def _listing(prompt: str, contest: Contest, criterion: str) -> str:
    replies = (f"<{letter}>{reply}</{letter}>" for letter, reply in zip(ascii_uppercase, contest.replies, strict=False))
    return fill(prompt, request=contest.request, replies="\n".join(replies), criterion=criterion)


def _by_rank(order: list[int], shown: list[int]) -> list[Grade]:
    ranks = {shown[place]: rank for rank, place in enumerate(order)}
    return [1 - ranks[index] / (len(shown) - 1) if len(shown) > 1 else 0.5 for index in range(len(shown))]


def _user(text: str) -> Message:
    return {"role": "user", "content": text}

"""A judge that reasons in words. It is asked several times, and the most frequent verdict wins."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product

from claw.config.schema import SamplingConfig, number
from claw.rewards.answers import last_box, last_hint
from claw.rewards.cases import Case, Judgement
from claw.rewards.models import JudgeSettings, LocalModel, RemoteModel
from claw.seeds import derive_seed
from claw.services.http.calls import CallError, insist

VERDICTS = {"-1": -1, "0": 0, "1": 1, "+1": 1}

Vote = tuple[int, str | None]  # a verdict and a hint


@dataclass
class VotePrompt:
    count: int = number(3, at_least=1)
    temperature: float = number(0.6, at_least=0)
    instructions: str = ""
    case: str = ""


@dataclass
class Voter:
    model: LocalModel | RemoteModel
    prompt: VotePrompt
    settings: JudgeSettings

    def __post_init__(self) -> None:
        Case("", "", "", "").fill(self.prompt.case)

    def rule(self, cases: Sequence[Case]) -> list[Judgement | CallError]:
        count = self.prompt.count
        with ThreadPoolExecutor(self.settings.parallel) as threads:
            votes = list(threads.map(lambda seat: self._vote(*seat), product(cases, range(count))))
        return [tally(votes[start : start + count]) for start in range(0, len(votes), count)]

    def _vote(self, case: Case, seat: int) -> Vote | CallError:
        prompt = self.prompt
        messages = [
            {"role": "system", "content": prompt.instructions},
            {"role": "user", "content": case.fill(prompt.case)},
        ]
        sampling = SamplingConfig(prompt.temperature, self.settings.max_tokens)
        return insist(
            lambda attempt: read_vote(self.model.ask(messages, sampling, derive_seed(case, seat, attempt))),
            self.settings.retries,
        )


def read_vote(text: str) -> Vote:
    """The last box and the last hint count."""
    if (said := last_box(text)) not in VERDICTS:
        raise CallError(f"Its answer ended with no \\boxed{{-1}}, \\boxed{{0}} or \\boxed{{1}}: {text[-80:]!r}")
    return VERDICTS[said], last_hint(text) or None


def tally(votes: Sequence[Vote | CallError]) -> Judgement | CallError:
    """A tie is neutral. The hint is the longest among the votes that won."""
    valid = [vote for vote in votes if not isinstance(vote, CallError)]
    if not valid:
        return CallError(votes[-1])
    (verdict, most), *others = Counter(verdict for verdict, _ in valid).most_common()
    verdict = 0 if others and others[0][1] == most else verdict
    hint = max((hint for said, hint in valid if hint and said == verdict), key=len, default=None)
    return Judgement(verdict, [None if isinstance(vote, CallError) else vote[0] for vote in votes], hint)

"""`reward=judge`: a language model reads what happened next, and gives each turn a verdict and a hint."""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from claw.config.schema import Config, number
from claw.policy.policy import Policy
from claw.records import Group, Turn, turns_of
from claw.rewards.cases import Case, JudgeError, Ruling
from claw.rewards.env import EnvScorer
from claw.rewards.labels import LabelPrompt, LabelReader
from claw.rewards.models import LocalModel, RemoteModel
from claw.rewards.scorer import Scorer
from claw.rewards.votes import VotePrompt, Voter

log = logging.getLogger(__name__)

CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
RECENT = 20  # the rulings over which failures are counted


class Reading(StrEnum):
    auto = "auto"  # labels for a local model on a CPU, else votes
    labels = "labels"
    votes = "votes"


@dataclass
class Judge(Scorer):
    model: str | None = None
    url: str | None = None
    reading: Reading = Reading.auto
    max_chars: int = number(4000, at_least=40)  # of each of the three texts
    timeout_s: float = number(120.0, above=0)
    retries: int = number(2, at_least=0)
    parallel: int = number(8, at_least=1)
    labels: LabelPrompt = field(default_factory=LabelPrompt)
    votes: VotePrompt = field(default_factory=VotePrompt)

    def __post_init__(self) -> None:
        if self.url and self.reading is Reading.labels:
            raise ValueError("reading=labels needs a local model. Leave reward.url or reward.reading out.")

    def open(self, config: Config, policy: Policy) -> None:
        on_cpu = config.hardware.device == "cpu"
        self._failed: deque[bool] = deque(maxlen=RECENT)
        self._model: LocalModel | RemoteModel
        if self.url:
            self._model = RemoteModel(self.url, self.model, self.timeout_s)
        else:
            path = self.model or (CPU_MODEL if on_cpu else config.model.path)
            self._model = LocalModel(path, config, policy, self.timeout_s)
        self._reader: LabelReader | Voter = Voter(self._model, self.votes, self.retries, self.parallel)
        by_labels = self.reading is Reading.labels or (self.reading is Reading.auto and on_cpu)
        if by_labels and isinstance(self._model, LocalModel):
            self._reader = LabelReader(self._model, self.labels)

    def score(self, groups: Sequence[Group]) -> None:
        EnvScorer(verdicts=False, hints=False).score(groups)  # the outcome stays the environment's
        turns = [turn for turn in turns_of(groups) if turn.skipped is None and turn.next_state is not None]
        cases = [Case.of(turn, self.max_chars) for turn in turns]
        distinct = list(dict.fromkeys(cases))
        rulings = dict(zip(distinct, self.rule(distinct), strict=True))
        for turn, case in zip(turns, cases, strict=True):
            self._apply(rulings[case], turn)

    def rule(self, cases: Sequence[Case]) -> list[Ruling | JudgeError]:
        return self._reader.rule(cases)

    def close(self) -> None:
        self._model.close()

    def _apply(self, ruling: Ruling | JudgeError, turn: Turn) -> None:
        self._failed.append(isinstance(ruling, JudgeError))
        if isinstance(ruling, Ruling):
            turn.verdict, turn.votes, turn.hint = ruling
            return
        turn.skipped = "judge_failed"
        if sum(self._failed) >= max(3, len(self._failed) / 2):
            failures = f"{sum(self._failed)} of its last {len(self._failed)} turns"
            log.warning("The judge failed on %s, which teach nothing. %s", failures, ruling)
            self._failed.clear()

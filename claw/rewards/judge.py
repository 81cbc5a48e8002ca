"""`reward=judge`: a language model reads what happened next, and gives each turn a verdict and a hint."""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from claw.records import Group, Turn, turns_of
from claw.rewards.cases import Case, Judgement
from claw.rewards.env import EnvScorer
from claw.rewards.labels import LabelPrompt, LabelReader
from claw.rewards.models import JudgeSettings
from claw.rewards.scorer import Reads, Resources, Scorer
from claw.rewards.votes import VotePrompt, Voter
from claw.services.http.calls import CallError

log = logging.getLogger(__name__)

RECENT = 20  # the rulings over which failures are counted


@dataclass
class Judge(JudgeSettings, Scorer):
    labels: LabelPrompt = field(default_factory=LabelPrompt)
    votes: VotePrompt = field(default_factory=VotePrompt)

    reads, has_outcome = Reads.next_state, False

    def open(self, resources: Resources) -> None:
        self._failed: deque[bool] = deque(maxlen=RECENT)
        self.reader: LabelReader | Voter = self.connect(
            resources, lambda model: LabelReader(model, self.labels), lambda model: Voter(model, self.votes, self)
        )

    def score(self, groups: Sequence[Group]) -> None:
        EnvScorer(verdicts=False, hints=False).score(groups)  # the outcome stays the environment's
        turns = [turn for turn in turns_of(groups) if turn.skipped is None and turn.next_state is not None]
        cases = [Case.of(turn, self.max_chars) for turn in turns]
        distinct = list(dict.fromkeys(cases))
        rulings = dict(zip(distinct, self.rule(distinct), strict=True))
        for turn, case in zip(turns, cases, strict=True):
            self._apply(rulings[case], turn)

    def rule(self, cases: Sequence[Case]) -> list[Judgement | CallError]:
        return self.reader.rule(cases)

    def _apply(self, ruling: Judgement | CallError, turn: Turn) -> None:
        self._failed.append(isinstance(ruling, CallError))
        if isinstance(ruling, Judgement):
            turn.verdict, turn.votes, turn.hint = ruling
            return
        turn.skipped = "judge_failed"
        if sum(self._failed) >= max(3, len(self._failed) / 2):
            failures = f"{sum(self._failed)} of its last {len(self._failed)} turns"
            log.warning("The judge failed on %s, which teach nothing. %s", failures, ruling)
            self._failed.clear()

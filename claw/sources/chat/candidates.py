"""Scores the candidates for one answer, while its client waits."""

import math
from dataclasses import replace

from claw.config.sources import ChatConfig
from claw.endpoint.response import ChatResponse
from claw.errors import first_line
from claw.records import Ending, Episode, Failure, Group, Metrics
from claw.results.health import FailureWarnings
from claw.rewards.scorer import Scorer
from claw.services.deadline import run_with_deadline


class CandidateRanker:
    def __init__(self, scorer: Scorer, config: ChatConfig) -> None:
        self.candidates, self._timeout_s = config.candidates, config.max_scoring_s
        self._scorer, self._report = scorer, FailureWarnings()

    def rank(self, response: ChatResponse, request: str) -> list[Metrics]:
        """Puts the best first, and returns their measures. One that could not be scored comes last, and is skipped."""
        turns = [replace(turn, reward=0.0, skipped=None, user_text=request) for turn in response.turns]
        episodes = [Episode(0, [turn], Ending.DONE) for turn in turns]
        late = Failure("scoring_failed", f"Scoring took over {self._timeout_s:g} s. Raise env.max_scoring_s.")
        if failure := run_with_deadline(self._score, {"": Group(episodes)}, 1, self._timeout_s).get("", late):
            episodes = [Episode(0, [replace(turn)]) for turn in response.turns]  # a late scorer still has the others
            for episode in episodes:
                episode.fail(failure)
        self._report(episodes)
        for turn, episode in zip(response.turns, episodes, strict=True):
            (scored,) = episode.turns
            turn.reward, turn.verdict, turn.hint = episode.outcome, scored.verdict, scored.hint
            turn.skipped = turn.skipped or scored.skipped
        scores = [-math.inf if episode.outcome is None else episode.outcome for episode in episodes]
        response.reorder(order := sorted(range(len(scores)), key=lambda place: -scores[place]))
        return [episodes[place].measures for place in order]

    def _score(self, _: str, group: Group) -> Failure | None:
        try:
            self._scorer.score([group])
        except Exception as error:
            return Failure("scoring_failed", first_line(error))
        return None

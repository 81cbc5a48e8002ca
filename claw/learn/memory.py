"""The best right episode of each task that has been tried, for expert iteration to imitate."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from claw.data.identity import Task, continues
from claw.messages import Message
from claw.pictures import pictures_in
from claw.records import Completion, Episode, Group, Metrics, Prompt, Turn, episodes_of
from claw.seeds import derive_seed

MAX_TASKS, MAX_TOKENS = 8192, 2**22  # past either, the tasks that were met first are forgotten
EXPLORING = "exploring"  # why a turn has no part in the other terms of the loss
EASY_SHARE = 1 / 4  # how often an easy task is imitated, beside another

Key = tuple[str, int]  # the part of a mix, and the task's seed


class Merit(NamedTuple):
    """What right episodes are compared by, in this order."""

    outcome: float
    uncut: bool  # every reply came to its end
    brevity: int  # the number of turns, negated
    logprob: float  # when it was found. Later it is likely only because it was trained on, even if it is right by luck

    @classmethod
    def of(cls, episode: Episode) -> "Merit":
        completions = [turn.completion for turn in episode.turns]
        uncut = all(completion.stop_reason != "length" for completion in completions)
        logprob = sum(sum(completion.logprobs) for completion in completions)
        return cls(episode.outcome or 0.0, uncut, -len(completions), logprob)


@dataclass
class Record:
    """What is known of one task."""

    content: str = ""  # the task's. Empty where a program chose it
    failures: int = 0  # steps that tried it before it was solved
    reviews: int = 0  # steps that tried it afterwards
    closest: float = -math.inf  # the best outcome while it was unsolved
    merit: Merit | None = None  # of the kept episode. None while it is unsolved
    replies: Sequence[tuple[Prompt, Completion]] = ()  # that episode's, to imitate
    example: Sequence[Message] = ()  # that episode as another task's prompt shows it. Empty if none may
    imitated_at: int | None = None  # the step. None while that is due
    is_easy: bool = False  # the policy solved it in every try, when it was last tried

    @property
    def lengths(self) -> list[int]:
        return [len(prompt.ids) + len(completion.ids) for prompt, completion in self.replies]


class Memory:
    """The learner fills it and imitates from it, and the source reads it to choose what to try."""

    def __init__(self, seed: int) -> None:
        self.seed, self.step = seed, 0
        self.records: dict[Key, Record] = {}

    def introduce(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            self.records.setdefault((task.env, task.seed), Record(task.content))

    def keep(self, groups: Sequence[Group]) -> list[Turn]:
        """Takes a step's episodes, whose held-out turns are marked. Returns the turns that it has kept."""
        self.step += 1
        by_task = defaultdict(list)
        for episode in episodes_of(groups):
            by_task[episode.env, episode.task].append(episode)
        kept = [self._update(key, episodes) for key, episodes in by_task.items()]
        self._forget()
        return [turn for turns in kept for turn in turns]

    def recall(self, count: int) -> list[list[Turn]]:
        """All the episodes that are due, and others up to `count`, by how long they have waited and by chance."""
        rng = random.Random(derive_seed(self.seed, "recall", self.step))

        def urgency(record: Record) -> float:
            if record.imitated_at is None:
                return math.inf
            waited = self.step - record.imitated_at
            return waited * rng.uniform(1, 2) * (EASY_SHARE if record.is_easy else 1)

        solved = sorted((record for record in self.records.values() if record.merit), key=urgency, reverse=True)
        chosen = solved[: max(count, sum(record.imitated_at is None for record in solved))]
        rng.shuffle(chosen)
        for record in chosen:
            record.imitated_at = self.step
        return [[Turn([], *reply, "", demonstrated=True) for reply in record.replies] for record in chosen]

    def metrics(self) -> Metrics:
        solved = sum(record.merit is not None for record in self.records.values())
        return {"memory/tried": len(self.records), "memory/solved": solved}

    def state_dict(self) -> dict[str, Any]:
        records = {key: vars(one) | {"merit": one.merit and tuple(one.merit)} for key, one in self.records.items()}
        return {"step": self.step, "records": records}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self.step, self.records = stored["step"], {}
        for key, values in stored["records"].items():
            self.records[key] = Record(**values | {"merit": values["merit"] and Merit(*values["merit"])})

    def _update(self, key: Key, episodes: Sequence[Episode]) -> list[Turn]:
        """Notes one step's tries at a task. Returns the turns of the one that it keeps, if it keeps one."""
        record = self.records.setdefault(key, Record())
        right = [one for one in episodes if one.success and one.outcome is not None and _worth_imitating(one)]
        if record.merit:
            record.reviews += 1
        elif not right:
            record.failures += 1
            record.closest = max([record.closest, *(one.outcome for one in episodes if one.outcome is not None)])
        kept = _keep_if_better(record, max(right, key=Merit.of)) if right else []
        successes = [one.success for one in episodes if not one.explores]
        record.is_easy = all(successes)
        if kept:
            record.imitated_at = self.step if record.is_easy and not record.reviews else None
        elif not any(successes):  # if it was solved before, that has been forgotten
            record.imitated_at = None
        return kept

    def _forget(self) -> None:
        tokens = sum(sum(record.lengths) for record in self.records.values())
        while len(self.records) > MAX_TASKS or tokens > MAX_TOKENS:
            tokens -= sum(self.records.pop(next(iter(self.records))).lengths)


def _keep_if_better(record: Record, episode: Episode) -> list[Turn]:
    turns = _worth_imitating(episode)
    is_known = [turn.completion.ids for turn in turns] == [completion.ids for _, completion in record.replies]
    if record.merit and (is_known or Merit.of(episode) <= record.merit):
        return []
    record.merit = Merit.of(episode)
    record.replies = [(turn.prompt, replace(turn.completion, temperature=1.0)) for turn in turns]
    record.example = _as_example(episode) if len(turns) == len(episode.turns) else ()
    return turns


def _worth_imitating(episode: Episode) -> list[Turn]:
    """A right episode may still have a mistake in it, or show a held-out task on its way."""
    return [turn for turn in episode.turns if turn.skipped in (None, EXPLORING) and turn.verdict != -1]


def _as_example(episode: Episode) -> list[Message]:
    """As much of its beginning as one prompt showed. Tasks with pictures cannot be matched by their words."""
    opening = episode.turns[0].messages
    last = next(turn for turn in reversed(episode.turns) if continues(turn.messages, opening))
    messages = [message for message in (*last.messages, last.message) if message["role"] != "system"]
    return [] if episode.held_out or pictures_in(messages) else messages

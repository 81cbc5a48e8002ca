"""Hands out tasks, and has each played several times: a step at a time, or ahead of the learner (train.max_lag)."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count

from claw.components import Components
from claw.data.identity import Task
from claw.engines.engine import EXPLORER
from claw.learn.memory import EXPLORING, Memory
from claw.learn.search import Attempt, Search
from claw.records import Episode, Group, Metrics, episodes_of
from claw.rewards.scorer import ScoringInterrupted
from claw.sources.buffer import Buffer
from claw.sources.mixed_tasks import TaskSet
from claw.sources.prefetch import Play, Prefetcher
from claw.sources.source import Source


class TaskSource(Source):
    """The base of the sources whose tasks claw chooses."""

    tasks: TaskSet

    def __init__(self, components: Components, parallel: int) -> None:
        super().__init__(components)
        self._parallel = parallel
        self._prefetcher: Prefetcher | None = None
        self.memory = Memory(self.config.seed) if self.config.method.imitation_weight else None

    @abstractmethod
    def attempt(self, attempts: Sequence[Attempt], label: object, evaluated: int | None = None) -> list[Group] | None:
        """A scored group for each, or None after a stop was asked for. Several threads may call it at once.

        `label` decides the samples. `evaluated` is the version under evaluation, and None in training.
        """

    def play(self, tasks: Sequence[Task], size: int, label: object, evaluated: int | None = None) -> list[Group] | None:
        """The same, with `size` plain tries at each task."""
        temperature = self.config.sampling.temperature if evaluated is None else self.config.eval.temperature
        return self.attempt([Attempt(task, size, temperature) for task in tasks], label, evaluated)

    def room_for_examples(self, env: str) -> int:
        """The tokens that a prompt with examples may have, in this part of a mix. 0 if claw writes no prompts."""
        return 0

    def collect(self, step: int) -> list[Group] | None:
        """With no lag, a step's tasks are played together and in a fixed order. With lag, each has its own pace."""
        try:
            if self.memory:
                return self._search_step(self.memory, step)
            if not self.config.train.max_lag:
                return self._play_step(step)
            if self._prefetcher is None:
                self._prefetcher = Prefetcher(self._plays(step), self.config, self._parallel)
                self.components.stack.callback(self._prefetcher.close)
            return self._prefetcher.take(step, self.interrupted)
        except ScoringInterrupted:
            return None

    def choose_version(self, step: int, groups: Sequence[Group]) -> tuple[int, Metrics]:
        return step, {"time/sampler_idle": self._prefetcher.idle_s()} if self._prefetcher else {}

    def end_step(self, step: int) -> None:
        if self._prefetcher and step != self.config.steps:
            self._prefetcher.release_batch()

    def evaluate(self, version: int) -> list[Group]:
        return self._score(self.tasks.evaluation, "evaluation", version)

    def validate(self, version: int) -> list[Group]:
        return self._score(self.tasks.validation, "validation", version) if self.tasks and self.tasks.validation else []

    def _score(self, tasks: Sequence[Task], label: str, version: int) -> list[Group]:
        groups = self.play(tasks, self.config.eval.episodes_per_task, label, version)
        if groups is None:
            raise KeyboardInterrupt  # half an evaluation is no result, so the run stays at its last checkpoint
        return groups

    def _search_step(self, memory: Memory, step: int) -> list[Group] | None:
        search = Search(memory, self.config)
        new, again = search.choose(self.tasks.upcoming(step))
        tasks = list(new)
        for env, seed in again:
            tasks += [one._replace(env=env) for one in self.tasks.part(env).look_up([seed]) if isinstance(one, Task)]
        attempts = [one for task in tasks for one in search.attempts(task, self.room_for_examples(task.env))]
        attempts.sort(key=lambda attempt: (attempt.task.env, attempt.is_faded))  # each version has its own passes
        if any(attempt.is_faded for attempt in attempts):
            self.components.policy.engine.publish(EXPLORER)
        groups = self.attempt(attempts, step)
        if groups is None:  # a step that is broken off must leave the memory as it was
            return None
        memory.introduce(new)
        for episode in episodes_of(groups):
            _mark_if_exploring(episode, step - 1)
        return groups

    def _play_step(self, step: int) -> list[Group] | None:
        """With dynamic sampling, further batches are played until enough groups teach something."""
        size = self.config.train.episodes_per_task
        rounds = self.config.method.dynamic_sampling
        if not rounds:
            return self.play(self.tasks.training(step), size, step)
        buffer = Buffer(self.config, step)
        for round_ in range(1 + rounds):
            groups = self.play(self.tasks.training(step, round_), size, (step, round_))
            if groups is None:
                return None
            for group in groups:
                buffer.add(group)
            if buffer.full:
                break
        return buffer.batch()

    def _plays(self, first: int) -> Iterator[Play]:
        for step in count(first):
            for place, task in enumerate(self.tasks.training(step)):
                yield partial(self.play, [task], self.config.train.episodes_per_task, (step, place))


def _mark_if_exploring(episode: Episode, served: int) -> None:
    """Only imitation may learn from such an episode. Its turns get the version that the explorer was made from."""
    episode.explores |= any(turn.completion.version == EXPLORER for turn in episode.turns)
    if episode.explores:
        for turn in episode.turns:
            turn.skipped = turn.skipped or EXPLORING
            turn.completion = replace(turn.completion, version=served)

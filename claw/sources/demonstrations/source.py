"""Batches of demonstrations. The run's own environment still evaluates."""

import logging
import random
from collections.abc import Callable, Iterator
from itertools import count, islice

from claw.components import Components
from claw.config.schema import Split
from claw.config.sources import part_weight
from claw.envs.taskfiles.values import normalize_text
from claw.errors import ClawError
from claw.pictures import pictures_in
from claw.records import Completion, Ending, Episode, Group, Turn
from claw.seeds import derive_seed
from claw.sources.demonstrations.held_out import held_out_texts
from claw.sources.demonstrations.readers import Demonstration, Example, open_demonstrations
from claw.sources.source import Source
from claw.sources.tasks import TaskSet, apportion

log = logging.getLogger(__name__)


class DemonstrationSource(Source):
    """Goes through all demonstrations in a random order before it repeats any."""

    def __init__(self, components: Components, open_evaluator: Callable[[Components], Source]) -> None:
        super().__init__(components)
        self._demonstrations = open_demonstrations(self.config, components.stack)  # before any model loads
        self._evaluator = open_evaluator(components)
        self._tasks: TaskSet | None = getattr(self._evaluator, "tasks", None)
        given = self.config.method.demonstrations
        self._held_out_texts = held_out_texts(self.config, self._tasks) if self._tasks and given else set()
        self._weights = {name: part_weight(self.config, name) for name in self._demonstrations}
        self._usable = {name: self._not_held_out(name) for name in self._demonstrations}
        if self.config.train.picture_noise and not self._shows_pictures():
            raise ClawError("No demonstration has a picture for train.picture_noise. Set env.view or env.image.")
        self.resume(0)

    def split_digest(self) -> str | None:
        return self._evaluator.split_digest()

    def resume(self, step: int) -> int:
        self._upcoming = islice(self._batches(), step, None)
        return step

    def collect(self, step: int) -> list[Group]:
        return [Group([self._episode(name, index, step - 1)]) for name, index in next(self._upcoming)]

    def evaluate(self, version: int) -> list[Group]:
        return self._evaluator.evaluate(version)

    def _batches(self) -> Iterator[list[tuple[str, int]]]:
        streams = {name: self._shuffled(name) for name in self._usable}
        for step in count(1):
            sizes = apportion(self._weights, self.config.train.tasks_per_step, derive_seed(self.config.seed, step))
            yield [(name, index) for name, size in sizes.items() for index in islice(streams[name], size)]

    def _shuffled(self, name: str) -> Iterator[int]:
        rng, usable = random.Random(derive_seed(self.config.seed, "demonstrations", name)), self._usable[name]
        while True:
            yield from rng.sample(usable, len(usable))

    def _not_held_out(self, name: str) -> list[int]:
        some = self._demonstrations[name]
        if not (usable := [index for index in range(len(some)) if not self._held_out(some[index], name)]):
            raise ClawError("Every demonstration shows a held-out task. Give others, or another env.test_tasks.")
        why = " The others show held-out tasks." * (len(usable) < len(some))
        log.info("%sSFT learns from %d of %d demonstrations.%s", name and f"{name}: ", len(usable), len(some), why)
        return usable

    def _shows_pictures(self) -> bool:
        usable = (self._demonstrations[name][index] for name, indices in self._usable.items() for index in indices)
        return any(pictures_in(example.messages) for one in usable for example in one.examples)

    def _held_out(self, demonstration: Demonstration, name: str) -> bool:
        if (tasks := self._tasks) and demonstration.starts:
            trained_on = any(tasks.split_of(start, name) is Split.train for start in demonstration.starts)
            return not trained_on or any(tasks.held_out(observation, name) for observation in demonstration.shown)
        shown = (example.messages[-2]["content"] for example in demonstration.examples)
        return any(normalize_text(text) in self._held_out_texts for text in shown)

    def _episode(self, name: str, index: int, version: int) -> Episode:
        turns = [self._turn(example, version) for example in self._demonstrations[name][index].examples]
        return Episode(index, turns, Ending.DONE, env=name)

    def _turn(self, example: Example, version: int) -> Turn:
        template, prefill = self.components.template, example.prefill.rstrip(" ")
        prompt, ids = template.demonstration(example.messages, prefill, example.tools)
        completion = Completion(ids, (0.0,) * len(ids), 1.0, version, "stop")
        reply = template.reply(prompt, ids[:-1], example.tools)
        turn = Turn(example.messages[:-1], prompt, completion, reply, prefill, example.tools, demonstrated=True)
        if len(prompt.ids) + len(ids) > self.components.weights.context_tokens:
            turn.skipped = "context_overflow"
        return turn


class NoEnvSource(Source):
    """`env=none`: demonstrations are learned, and nothing is evaluated."""

    def collect(self, step: int) -> None:
        return None

    def evaluate(self, version: int) -> list[Group]:
        return []

"""Which tasks are trained on, and which are held out. The split goes by content, so no seed can leak a task.

Each first observation is hashed: the lowest hashes are for testing, and the highest for validation.
The cuts are set on a survey of the environment's tasks, so that a small environment gets its exact shares.
A test set that the environment brings replaces the lowest hashes.
"""

import logging
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, islice
from typing import NamedTuple, Protocol

from claw.config.schema import DEFAULT_EVAL_EPISODES, Config, Split
from claw.envs import Observation
from claw.errors import ClawError
from claw.records import Failure
from claw.seeds import SEED_LIMIT, derive_seed

log = logging.getLogger(__name__)

SURVEYED = 256  # distinct tasks that set the cuts
PATIENCE = 1024  # seeds in a row without a new task, after which a small environment has shown all that it has

Starts = Callable[[Sequence[int]], list[Observation | Failure]]  # how the tasks of these seeds begin


class Task(NamedTuple):
    """A seed, and the first observation that it gives."""

    seed: int
    start: Observation
    env: str = ""  # in a mix, the name of its part


class TaskSet(Protocol):
    """What a source needs of its tasks."""

    evaluation: list[Task]
    known_held_out: list[Task]  # the test and validation tasks that have been seen, evaluated or not

    def training(self, *label: int) -> list[Task]: ...

    def split_of(self, observation: Observation, env: str = "") -> Split: ...

    def held_out(self, observation: Observation, env: str = "") -> bool: ...

    def digest(self) -> str: ...


class Tasks:
    """Draws training tasks for each step, and holds the evaluation tasks."""

    def __init__(self, starts: Starts, config: Config, test_seeds: Sequence[int] = ()) -> None:
        self._starts, self._eval = starts, config.eval
        self._seed, self._per_step = config.seed, config.train.tasks_per_step
        self.unstartable: Failure | None = None  # the first seed that failed
        test_set = self._start_all(test_seeds)
        self._test_contents = {task.start.content for task in test_set}
        share, episodes = self._eval.held_out_share, self._eval.episodes or DEFAULT_EVAL_EPISODES
        survey = self._survey(max(SURVEYED, math.ceil(1.5 * episodes / (share or 1))))

        hashes = sorted({_split_key(task.start): _hash(task.start) for task in survey[:SURVEYED]}.values())
        held_out = round(share * len(hashes))
        self._last_test = hashes[held_out - 1] if held_out and not test_set else -1
        # Validation tasks are set apart only in a run that evaluates on them.
        self._first_validation = hashes[-held_out] if held_out and self._eval.split is Split.validation else SEED_LIMIT

        # The same distinct tasks in every run, whatever its seed.
        if test_set and self._eval.split is Split.test:
            self.evaluation = test_set[: self._eval.episodes]
        else:
            self.evaluation = [task for task in survey if self.split_of(task.start) is self._eval.split][:episodes]
        self.known_held_out = [*test_set, *(task for task in survey if self.split_of(task.start) is not Split.train)]
        self._surveyed = {task.start.content for task in survey}
        if not self.evaluation:
            raise _none_found(self._eval.split)

    def digest(self) -> str:
        contents = [task.start.content for task in self.evaluation]
        return f"{derive_seed(self._last_test, self._first_validation, contents):08x}"

    def split_of(self, observation: Observation, env: str = "") -> Split:
        """Of the task that begins so."""
        value = _hash(observation)
        if value <= self._last_test or observation.content in self._test_contents:
            return Split.test
        return Split.validation if value >= self._first_validation else Split.train

    def reserve(self, tasks: Iterable[Task]) -> None:
        """Never trains on these either."""
        self._test_contents |= {task.start.content for task in tasks}

    def held_out(self, observation: Observation, env: str = "") -> bool:
        """Whether an observation shows a held-out task. One with no key that starts no known task does not."""
        is_task = observation.key is not None or observation.content in self._surveyed
        return is_task and self.split_of(observation) is not Split.train

    def training(self, *label: int) -> list[Task]:
        """A batch of tasks. Its label is the step, and then the round if the step needs more than one."""
        drawn = self._draw(derive_seed(self._seed, "tasks", *label), batch=2 * self._per_step)
        allowed = (t for t in islice(drawn, PATIENCE * self._per_step) if self.split_of(t.start) is Split.train)
        if len(chosen := list(islice(allowed, self._per_step))) < self._per_step:
            raise _none_found(Split.train)
        return chosen

    def _start_all(self, seeds: Sequence[int]) -> list[Task]:
        tasks = []
        for number, (seed, start) in enumerate(zip(seeds, self._starts(seeds) if seeds else [], strict=True), 1):
            if isinstance(start, Failure):
                raise ClawError(f"Test task {number} does not start. Fix it or remove it. {start.detail}")
            tasks.append(Task(seed, start))
        return tasks

    def _survey(self, wanted: int) -> list[Task]:
        found: dict[str, Task] = {}
        repeats = 0
        for task in self._draw(derive_seed("survey"), batch=128, allow_timeouts=False):
            repeats = repeats + 1 if task.start.content in found else 0
            found.setdefault(task.start.content, task)
            if len(found) == wanted or repeats == PATIENCE:
                break
        return list(found.values())

    def _draw(self, stream: int, batch: int, allow_timeouts: bool = True) -> Iterator[Task]:
        """Yields tasks, skipping seeds that fail. The survey allows no timeouts, or timing would decide the split."""
        rng = random.Random(stream)
        while True:
            seeds = [rng.randrange(SEED_LIMIT) for _ in range(batch)]
            starts = self._starts(seeds)
            failures = [start for start in starts if isinstance(start, Failure)]
            if not allow_timeouts and any(failure.cause == "timeout" for failure in failures):
                raise ClawError(f"The environment did not start {batch} episodes in time. Raise env.timeout_s.")
            if len(failures) == batch:
                raise ClawError(f"The environment could not start any of {batch} episodes: {failures[0].detail}")
            if failures and not self.unstartable:
                self.unstartable = failures[0]
                log.warning(
                    "%d of %d tasks did not start, and are skipped. %s", len(failures), batch, failures[0].detail
                )
            yield from (
                Task(seed, one) for seed, one in zip(seeds, starts, strict=True) if isinstance(one, Observation)
            )


class MixedTasks:
    """The tasks of several environments. What one of them is evaluated on, none is trained on."""

    def __init__(self, parts: Mapping[str, Tasks], weights: Mapping[str, float], config: Config) -> None:
        self._parts, self._weights, self._config = parts, weights, config
        self.evaluation = [task._replace(env=name) for name, part in parts.items() for task in part.evaluation]
        self.known_held_out = [task for part in parts.values() for task in part.known_held_out]
        for part in parts.values() if config.eval.split is not Split.train else ():
            part.reserve(self.evaluation)

    def training(self, *label: int) -> list[Task]:
        counts = apportion(self._weights, self._config.train.tasks_per_step, derive_seed(self._config.seed, *label))
        drawn = {name: self._parts[name].training(*label)[:count] for name, count in counts.items() if count}
        return [task._replace(env=name) for name, tasks in drawn.items() for task in tasks]

    def split_of(self, observation: Observation, env: str = "") -> Split:
        return self._parts[env].split_of(observation)

    def held_out(self, observation: Observation, env: str = "") -> bool:
        return self._parts[env].held_out(observation)

    def digest(self) -> str:
        return f"{derive_seed([part.digest() for part in self._parts.values()]):08x}"


def apportion(weights: Mapping[str, float], total: int, seed: int) -> dict[str, int]:
    """Whole numbers that are within 1 of each one's share, and equal to it on average."""
    offset, sums = random.Random(seed).random(), list(accumulate(weights.values(), initial=0.0))
    cuts = [math.floor(total * (value / sums[-1]) + offset) for value in sums]
    return {name: cuts[at + 1] - cuts[at] for at, name in enumerate(weights)}


def _split_key(observation: Observation) -> str:
    return observation.content if observation.split_key is None else observation.split_key


def _hash(observation: Observation) -> int:
    return derive_seed("split", _split_key(observation))


def _none_found(split: Split) -> ClawError:
    problem = f"There are too few different tasks (first observations): none falls in the {split} split."
    return ClawError(f"{problem} To train and evaluate on the same tasks, set eval.split=train eval.held_out_share=0.")

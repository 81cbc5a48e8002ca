"""Which tasks are trained on, and which are held out. The split goes by content, so no seed can leak a task.

A hash gives each observation a place on a line: the low end is for testing, the high end for validation.
The cuts are set on a survey of the environment's tasks, so that a small environment gets its exact shares.
"""

import math
import random
from collections.abc import Iterator
from itertools import islice

from claw.config.schema import Config, Split
from claw.envs import Observation
from claw.envs.client import RemoteEnvs
from claw.errors import ClawError
from claw.records import Failure
from claw.seeds import SEED_LIMIT, derive_seed

SURVEYED = 256  # distinct tasks that set the cuts
PATIENCE = 1024  # seeds in a row without a new task, after which a small environment has shown all that it has


class Tasks:
    def __init__(self, envs: RemoteEnvs, config: Config) -> None:
        self._envs, self._eval = envs, config.eval
        self._seed, self._per_step = config.seed, config.train.tasks_per_step
        share = self._eval.held_out_share
        survey = self._survey(max(SURVEYED, math.ceil(1.5 * self._eval.episodes / (share or 1))))

        places = sorted(_place(start) for start, _ in survey[:SURVEYED])
        held_out = round(share * len(places))
        self._last_test = places[held_out - 1] if held_out else -1
        # Validation tasks are set apart only in a run that evaluates on them.
        self._first_validation = places[-held_out] if held_out and self._eval.split is Split.validation else SEED_LIMIT

        # The same distinct tasks in every run, whatever its seed.
        self.evaluation = [seed for start, seed in survey if self.split_of(start) is self._eval.split]
        del self.evaluation[self._eval.episodes :]
        if not self.evaluation:
            raise _none_found(self._eval.split)

    def split_of(self, observation: Observation) -> Split:
        place = _place(observation)
        if place <= self._last_test:
            return Split.test
        return Split.validation if place >= self._first_validation else Split.train

    def training(self, step: int) -> list[int]:
        """The seeds of a step's tasks."""
        starts = self._starts(derive_seed(self._seed, "tasks", step), batch=2 * self._per_step)
        seeds = (
            seed for start, seed in islice(starts, PATIENCE * self._per_step) if self.split_of(start) is Split.train
        )
        if len(chosen := list(islice(seeds, self._per_step))) < self._per_step:
            raise _none_found(Split.train)
        return chosen

    def _survey(self, wanted: int) -> list[tuple[Observation, int]]:
        found: dict[str, tuple[Observation, int]] = {}
        fruitless = 0
        for start, seed in self._starts(derive_seed("survey"), batch=128):
            fruitless = fruitless + 1 if start.content in found else 0
            found.setdefault(start.content, (start, seed))
            if len(found) == wanted or fruitless == PATIENCE:
                break
        return list(found.values())

    def _starts(self, stream: int, batch: int) -> Iterator[tuple[Observation, int]]:
        rng = random.Random(stream)
        while True:
            seeds = [rng.randrange(SEED_LIMIT) for _ in range(batch)]
            starts = self._envs.reset(seeds)
            failures = [start for start in starts if isinstance(start, Failure)]
            if len(failures) == batch:
                raise ClawError(f"The environment could not start any of {batch} episodes: {failures[0].detail}")
            yield from (
                (start, seed) for start, seed in zip(starts, seeds, strict=True) if isinstance(start, Observation)
            )


def _place(observation: Observation) -> int:
    return derive_seed("split", observation.content)


def _none_found(split: Split) -> ClawError:
    return ClawError(
        f"The environment has too few different first observations: none falls in the {split} split. "
        "To train and evaluate on the same tasks, set eval.split=train eval.held_out_share=0."
    )

"""Which tasks are trained on, and which are held out. The split goes by content, so no seed can leak a task."""

import random
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from claw.config.schema import Config, Split
from claw.envs import Observation
from claw.envs.client import RemoteEnvs
from claw.errors import ClawError
from claw.records import Failure
from claw.seeds import SEED_LIMIT, derive_seed

SCAN_BATCH = 128
SCAN_PATIENCE = 1024  # seeds in a row without a new task, after which a small environment has shown all that it has


class Tasks:
    def __init__(self, envs: RemoteEnvs, config: Config) -> None:
        self._envs, self._eval = envs, config.eval
        self._seed, self._per_step = config.seed, config.train.tasks_per_step

    def split_of(self, observation: Observation) -> Split:
        """Validation tasks are set apart only for a run that evaluates on them. Test tasks always are."""
        place = derive_seed("split", observation.content) / SEED_LIMIT
        if place < self._eval.held_out_share:
            return Split.test
        if self._eval.split is Split.validation and place >= 1 - self._eval.held_out_share:
            return Split.validation
        return Split.train

    def training(self, step: int) -> list[int]:
        """The seeds of a step's tasks."""
        chosen: list[int] = []
        starts = self._starts(derive_seed(self._seed, "tasks", step), batch=2 * self._per_step)
        for seed, start in islice(starts, SCAN_PATIENCE + 8 * self._per_step):
            if start is not None and self.split_of(start) is Split.train:
                chosen.append(seed)
                if len(chosen) == self._per_step:
                    return chosen
        raise self._none_found(Split.train)

    @cached_property
    def evaluation(self) -> list[int]:
        """The seeds of up to `eval.episodes` distinct tasks: the same in every run, whatever its seed."""
        found: dict[str, int] = {}
        fruitless = 0
        for seed, start in self._starts(derive_seed("evaluation"), SCAN_BATCH):
            fruitless += 1
            if start is not None and self.split_of(start) is self._eval.split and start.content not in found:
                found[start.content], fruitless = seed, 0
            if len(found) == self._eval.episodes or fruitless == SCAN_PATIENCE:
                break
        if not found:
            raise self._none_found(self._eval.split)
        return list(found.values())

    def _starts(self, stream: int, batch: int) -> Iterator[tuple[int, Observation | None]]:
        rng = random.Random(stream)
        while True:
            seeds = [rng.randrange(SEED_LIMIT) for _ in range(batch)]
            starts = self._envs.reset(seeds)
            failures = [start for start in starts if isinstance(start, Failure)]
            if len(failures) == batch:
                raise ClawError(f"The environment could not start any of {batch} episodes: {failures[0].detail}")
            yield from ((seed, None if isinstance(s, Failure) else s) for seed, s in zip(seeds, starts, strict=True))

    def _none_found(self, split: Split) -> ClawError:
        return ClawError(
            f"The environment has too few different first observations: none falls in the {split} split. "
            "To train and evaluate on the same tasks, set eval.split=train eval.held_out_share=0."
        )

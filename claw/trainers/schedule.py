"""Fits a run to its budget: `max_minutes`, `train.passes`, or whichever of the two ends first.

The budget has equal parts, and `train.schedule` gets the last step of each as it ends. The learning rate and the run's
end read only that list, and never the clock, so a run that is given the list repeats exactly on any machine.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median

from claw.config.schema import SCHEDULE_PARTS, Config
from claw.errors import ClawError
from claw.records import Metrics

log = logging.getLogger(__name__)

RECENT_STEPS = 3  # the slowest of these is how long the next may take
STALL_FACTOR = 2  # a step that takes this many times the usual tells nothing of the next


class Schedule:
    """It sets `config.steps` once the end is known, since that is where all parts of a run look for it."""

    def __init__(self, config: Config, steps_per_pass: Callable[[], float | None], store: Callable[[], None]) -> None:
        self._config, self._ends, self._store = config, config.train.schedule, store
        self._used_s, self._since = 0.0, time.monotonic()
        self._recent_s: deque[float] = deque(maxlen=RECENT_STEPS)
        self._pass_steps = None
        if config.train.passes:
            if not (steps := steps_per_pass()):
                raise ClawError("train.passes needs a file of tasks to pass over. Give steps or max_minutes instead.")
            self._pass_steps = max(config.train.min_steps, math.ceil(config.train.passes * steps))
        if self._is_complete:
            log.info("The stored train.schedule is followed to step %d, whatever the budget.", config.last_step)
        else:
            config.steps = min((one for one in (config.steps, self._pass_steps) if one is not None), default=None)
        config.steps = config.last_step

    def resume(self, row: Metrics) -> None:
        """Starts the clock, from the metrics of the step that the run stands at."""
        self._used_s, self._since = row.get("time/training", 0.0), time.monotonic()

    @contextmanager
    def paused(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._since += time.monotonic() - started

    def advance(self, step: int) -> Metrics:
        """Called when a step has been learned, and before it is evaluated."""
        config, now = self._config, time.monotonic()
        self._recent_s.append(now - self._since)
        self._used_s, self._since = self._used_s + now - self._since, now
        if not (config.max_minutes or config.train.passes):
            return {}
        is_known = self._is_complete or step <= max(self._ends, default=0)  # as when a crashed step is done again
        if not is_known and (ended := self._parts_ended(step) - len(self._ends)) > 0:
            self._ends += [step] * ended
            self._store()
            config.steps = config.last_step
        metrics = {"time/training": self._used_s}
        if config.max_minutes:
            metrics["time/left"] = max(0.0, 60 * config.max_minutes - self._used_s)
        return metrics

    @property
    def _is_complete(self) -> bool:
        return len(self._ends) == SCHEDULE_PARTS

    def _parts_ended(self, step: int) -> int:
        budget_s = 60 * (self._config.max_minutes or math.inf)
        next_s = min(max(self._recent_s), STALL_FACTOR * median(self._recent_s))
        if step == self._config.steps or self._used_s + next_s > budget_s:
            return SCHEDULE_PARTS
        by_passes = SCHEDULE_PARTS * step // self._pass_steps if self._pass_steps else 0
        return max(by_passes, int(SCHEDULE_PARTS * self._used_s / budget_s))

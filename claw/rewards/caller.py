"""Calls the user's function in workers, so that a call that never returns can be ended.

The scoring thread hands out the calls in order, and a thread for each waits for its worker. Quick calls all go to one
worker. Another is started only when a call has waited for a second.
"""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

from claw.errors import ClawError
from claw.records import Failure
from claw.rewards import user_code
from claw.rewards.scorer import ScoringInterrupted
from claw.rewards.user_code import Call, Returned
from claw.services.workers import Worker, WorkerLostError, Workers

PATIENCE_S, IMPORT_S = 1.0, 600.0
GRACE_S = 10.0  # how long a call may have run before a stop no longer waits for it

Results = list[Returned | Failure]


class Caller:
    """One function, and the workers that have imported it."""

    def __init__(self, name: str, timeout_s: float, parallel: int, in_process: bool) -> None:
        self._name, self._timeout_s, self._closed = name, timeout_s, False
        self._workers = None if in_process else Workers(user_code.__name__, PATIENCE_S, parallel)
        self.stop_requested: Callable[[], bool] = lambda: False
        try:
            self.description = (
                self._workers.call(IMPORT_S, user_code.describe, name) if self._workers else user_code.describe(name)
            )
        except TimeoutError as error:
            raise ClawError(f"Cannot load '{name}': {error}. Try importing it in Python by itself.") from None

    def run(self, calls: Sequence[Call]) -> Results:
        if not self._workers:
            return user_code.run(self._name, calls, self._timeout_s)
        if self.description.is_async and len(calls) > 1:
            # Each has its own clock there. If one blocks the event loop or ends the process, all are tried apart.
            together = self._hand_out(self._workers, [calls], self._timeout_s + PATIENCE_S)
            if len(together) == len(calls):
                return together
        return self._hand_out(self._workers, [[call] for call in calls], self._timeout_s)

    def close(self) -> None:
        self._closed = True
        if self._workers:
            self._workers.close()

    def _hand_out(self, workers: Workers, batches: Sequence[Sequence[Call]], seconds: float) -> Results:
        """A batch whose worker was lost gives one failure."""
        begun: dict[Future[Results], float] = {}
        while len(begun) < len(batches) or wait(begun, PATIENCE_S).not_done:
            waits = (time.monotonic() - since for future, since in begun.items() if not future.done())
            if self._closed:
                return [Failure("reward_error", "The run is ending.")] * sum(map(len, batches))
            if self.stop_requested() and max(waits, default=0) > GRACE_S:
                raise ScoringInterrupted
            if len(begun) < len(batches) and (worker := workers.take()):
                future: Future[Results] = Future()
                arguments = workers, worker, batches[len(begun)], seconds, future
                threading.Thread(target=self._attend, args=arguments, daemon=True).start()
                begun[future] = time.monotonic()
        return [result for future in begun for result in future.result()]

    def _attend(
        self, workers: Workers, worker: Worker, calls: Sequence[Call], seconds: float, future: Future[Results]
    ) -> None:
        try:
            worker.call(IMPORT_S, user_code.describe, self._name)  # a new worker's imports are not on the clock
            results = worker.call(seconds, user_code.run, self._name, calls, self._timeout_s)
        except WorkerLostError:
            results = [Failure("reward_error", f"{self._name} ended its process, as by a crash or a lack of memory.")]
        except TimeoutError:
            results = [user_code.too_slow(self._name, self._timeout_s)]
        except Exception as error:
            results = [Failure("reward_error", f"{self._name} could not be called. {type(error).__name__}: {error}")]
        workers.give_back(worker)
        future.set_result(results)

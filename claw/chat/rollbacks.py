"""Going back to an older version, because a user asks or a lesson is forgotten. Each rollback is a step of the loop."""

from concurrent.futures import Future
from queue import SimpleQueue
from typing import NamedTuple

from claw.chat.lessons.forgetting import Forgetting
from claw.chat.lessons.rehearsal import Rehearsal
from claw.chat.storage.versions import Versions


class Rollback(NamedTuple):
    version: int
    asked: Future[int] | None  # nobody waits for one that forgets a lesson


class Rollbacks:
    def __init__(self, versions: Versions, forgetting: Forgetting, rehearsal: Rehearsal) -> None:
        self._versions = versions
        self._forgetting = forgetting
        self._rehearsal = rehearsal
        self._requests: SimpleQueue[tuple[int | None, Future[int]]] = SimpleQueue()

    def ask(self, version: int | None) -> int:
        """For a request's thread. Waits until the version is served, and returns it."""
        served: Future[int] = Future()
        self._requests.put((version, served))
        return served.result()

    def due(self) -> bool:
        return not self._requests.empty() or self._forgetting.due()

    def take(self) -> Rollback | None:
        """The next one. A request for a version that is not kept gets its error here."""
        before_lesson = self._forgetting.target()
        if before_lesson is not None:
            return Rollback(before_lesson, None)
        while not self._requests.empty():
            version, served = self._requests.get()
            try:
                return Rollback(self._versions.target(version), served)
            except Exception as error:
                served.set_exception(error)
        return None

    def go_back(self, rollback: Rollback) -> str:
        """Call it while the newer version is still served. Returns what the page says of it."""
        if not rollback.asked:
            self._forgetting.go_back(rollback.version)
            return f"From version {self._versions.served}, which had rehearsed a lesson that is no longer in use."
        self._rehearsal.stop()  # either would undo the rollback
        self._forgetting.stop()
        return f"From version {self._versions.served}."

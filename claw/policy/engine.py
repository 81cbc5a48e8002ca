"""An engine: ids in, ids and log-probs out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from claw.records import Completion, Ids


@dataclass(frozen=True)
class Request:
    prompt_ids: Ids
    temperature: float
    max_tokens: int
    seed: int
    stop_ids: Ids = ()
    allowed: Ids | None = None  # draw among these alone, with the log-probs renormalised over them

    def completion(self, ids: Sequence[int], logprobs: Sequence[float], version: int) -> Completion:
        reason: Literal["stop", "length"] = "stop" if ids[-1] in self.stop_ids else "length"
        allowed = (self.allowed,) * len(ids) if self.allowed else None
        return Completion(tuple(ids), tuple(logprobs), self.temperature, version, reason, allowed)


class Engine(Protocol):
    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """In request order."""

    def publish(self, version: int) -> None:
        """Serves the learner's present weights from now on."""

    def forget(self) -> None:
        """Drops what earlier requests left behind, if it could change the last bits of later results."""

    def close(self) -> None: ...

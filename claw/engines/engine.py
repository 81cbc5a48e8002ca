"""An engine: ids in, ids and log-probs out. Any number of threads may ask at once."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal, NamedTuple, Protocol

from claw.engines.grammar import Grammar
from claw.records import Completion, Ids, Message, Prompt
from claw.seeds import derive_seed

BASE = -1  # the version that is the model without its adapter
TRIAL = -2  # a version with scrambled weights, which only probes may reach. It is never served
EXPLORER = -3  # a version with a faded adapter, for expert iteration's search. It is never served


class Token(NamedTuple):
    id: int
    logprob: float
    alternatives: Sequence[tuple[int, float]] = ()  # the likeliest ids there, with their log-probs


@dataclass(frozen=True)
class Request:
    """One prompt to complete, and how to sample."""

    prompt: Prompt
    temperature: float
    max_tokens: int
    seed: int
    stop_ids: Ids = ()
    allowed: Ids | None = None  # sample among these alone, with the log-probs renormalised over them
    version: int | None = None  # None is whichever is served when the request arrives
    listener: Callable[[Token], bool | None] | None = None  # called with each token; True ends the reply
    alternatives: int = 0  # of the likeliest tokens, passed to the listener
    prefix_key: int | None = None  # requests with one key share a prefix, and so a replica
    replica: int | None = None
    grammar: Grammar | None = None  # the log-probs are renormalised over the tokens that it allows

    # The learner cannot reproduce these, so replies that use them are not trained on.
    top_p: float = 1.0
    top_k: int = 0

    deadline: float | None = None  # on the monotonic clock. A reply that is still being written ends there

    def ends_at(self, token: Token) -> bool:
        """Tells the listener of a token that was just drawn."""
        enough = self.listener is not None and self.listener(token)
        return bool(enough) or (self.deadline is not None and time.monotonic() > self.deadline)

    def completion(
        self, ids: Sequence[int], logprobs: Sequence[float], version: int, masks: Sequence[str] = ()
    ) -> Completion:
        """The grammar's `masks` are computed here, if the engine has not kept them."""
        reason: Literal["stop", "length"] = "stop" if ids[-1] in self.stop_ids else "length"
        allowed = (self.allowed,) * len(ids) if self.allowed else None
        masks = tuple(masks) or (self.grammar.masks(ids) if self.grammar else ())
        return Completion(tuple(ids), tuple(logprobs), self.temperature, version, reason, allowed, masks)


def prefix_key_of(messages: Sequence[Message]) -> int:
    """Hashes the messages before the first reply, so all turns of a conversation get the same key."""
    return derive_seed(list(takewhile(lambda message: message["role"] != "assistant", messages)))


class Engine(Protocol):
    keeps_versions: bool  # whether it holds several versions at once. If not, a version is served once published
    replicas: int

    @property
    def kept_tokens(self) -> int | None:
        """How many tokens of recent conversations its prefix cache is sure to keep. None if that is not known."""

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """Returns the completions in request order."""

    def publish(self, version: int) -> None:
        """Takes a copy of the learner's present weights, for requests that name this version. See `altered`."""

    def serve(self, version: int) -> None:
        """Makes a published version the default. The others go, once their replies have ended."""

    def clear_cache(self) -> None:
        """Clears the prefix cache, if it could change the last bits of later results."""

    def close(self) -> None: ...

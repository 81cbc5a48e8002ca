"""The episodes under way. Request threads begin and end them, and the loop's thread waits for its round to fill."""

import math
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from claw.config.schema import Config
from claw.endpoint.answer import Answer
from claw.endpoint.ask import Ask
from claw.endpoint.routes import Ticket
from claw.programs.results import Result
from claw.programs.rounds import Round, Seat
from claw.records import Episode, Failure, Group
from claw.seeds import derive_seed
from claw.tracking.health import FirstFailures
from claw.web.access import given_key
from claw.web.bodies import ApiError

POLL_S = 0.1


@dataclass
class Session:
    round: Round
    seat: Seat
    episode: Episode
    idle_s: float
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    key: str = field(default_factory=lambda: f"sk-claw-{secrets.token_hex(24)}")
    active: float = field(default_factory=time.monotonic)
    calls: "count[int]" = field(default_factory=count)
    answering: int = 0
    refusal: Failure | None = None  # of its last call


class Desk:
    def __init__(self, config: Config, base_url: str) -> None:
        self._config, self.base_url = config, base_url
        self._changed = threading.Condition()
        self._live: dict[str, Session] = {}
        self.rounds: list[Round] = []  # on offer, oldest first
        self.first_failures: list[Failure] | None = []  # None once an episode has gone well
        self._report = FirstFailures()

    def hold(self, round_: Round, go_on: Callable[[], bool]) -> bool:
        """Offers the round's episodes. Gives whether it filled."""
        with self._changed:
            self.rounds.append(round_)
            self._changed.notify_all()
            try:
                while not round_.full() and go_on():
                    self._changed.wait(POLL_S)
                    self._expire()
            finally:
                self.rounds.remove(round_)
            return round_.full()

    def take(self, from_round: Callable[[], list[Group]]) -> list[Group]:
        with self._changed:
            return from_round()

    def begin(self, evaluation: bool = False, idle_s: float = math.inf, wait_s: float = 0) -> Session | None:
        def offered() -> Session | None:
            for round_ in self.rounds if len(self._live) < self._config.env.parallel else ():
                if not round_.full() and (seat := round_.offer(evaluation)):
                    session = Session(round_, seat, Episode(seat.number, row=seat.task), idle_s)
                    self._live[session.id] = session
                    return session
            return None

        with self._changed:
            return self._changed.wait_for(offered, wait_s)

    def round_of(self, id_: str) -> Round | None:
        """None once the episode is over."""
        return session.round if (session := self._live.get(id_)) else None

    def end(self, id_: str, result: Result | Failure, task_id: str = "") -> Failure | None:
        """Gives the reason if the episode does not count."""
        with self._changed:
            if (session := self._live.pop(id_, None)) is None:
                return Failure("unknown_episode", "There is no such episode. It has ended, or was idle for too long.")
            episode = session.episode
            if session.refusal:  # whatever the program made of it
                episode.fail(session.refusal)
            elif isinstance(result, Failure):
                episode.fail(result)
            elif not episode.turns:
                cause = f"The likely cause is its base URL, which must be {self.base_url}, with the episode's key."
                episode.fail(Failure("no_model_call", f"The program ended without calling the model. {cause}"))
            else:
                result.apply(episode, self._config.env.success_at)
            session.round.settle(session.seat, episode, task_id)
            self._note(episode.failure)
            self._report([episode])
            self._changed.notify_all()
            return episode.failure

    def session(self) -> Session:
        """The one whose key the present request bears."""
        key = given_key().encode()
        if found := [one for one in self._live.copy().values() if secrets.compare_digest(one.key.encode(), key)]:
            return found[0]
        raise ApiError(401, "This key belongs to no episode under way. Each episode has its own.", "invalid_api_key")

    def receive(self, ask: Ask) -> Ticket:
        """The run decides how replies are drawn, or a program's temperature of 0 would leave nothing to compare."""
        session, config = self.session(), self._config
        ask.temperature = config.eval.temperature if session.seat.evaluation else config.sampling.temperature
        # A crash that a reply caused need not come again in training. An evaluation gets no second draw.
        attempt = [session.seat.attempts] if session.seat.attempts and not session.seat.evaluation else []
        ask.top_p, ask.top_k, ask.seed = 1.0, 0, derive_seed(session.seat.seed, next(session.calls), *attempt)
        self._count_answering(session, 1)
        return Ticket(
            {}, partial(self._record, session), session.seat.version, partial(self._count_answering, session, -1)
        )

    def _record(self, session: Session, answer: Answer) -> None:
        with self._changed:
            if session.id in self._live:
                session.episode.turns += answer.turns

    def _count_answering(self, session: Session, change: int) -> None:
        with self._changed:
            session.answering, session.active = session.answering + change, time.monotonic()

    def _expire(self) -> None:
        for one in list(self._live.values()):
            if not one.answering and time.monotonic() - one.active > one.idle_s:
                self.end(one.id, Failure("timeout", f"The episode made no call for {one.idle_s:g} s, and did not end."))

    def _note(self, failure: Failure | None) -> None:
        if self.first_failures is not None:
            self.first_failures = [*self.first_failures[-100:], failure] if failure else None

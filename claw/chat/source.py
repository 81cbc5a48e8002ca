"""`env=chat`: serves the policy, and hands the loop what its conversations teach.

Request threads write turns into the database, the judging thread adds verdicts, and the loop's thread takes batches.
None of them waits for another. Only a rollback or a deletion waits, for the loop to be between two steps.
"""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from queue import SimpleQueue
from typing import Any

from claw.chat import welcome
from claw.chat.batches import Batches
from claw.chat.contests import Contests
from claw.chat.desk import Desk
from claw.chat.erasing import erase
from claw.chat.gate import Gate
from claw.chat.history import Rules
from claw.chat.judging import POLL_S, Judging, groups_of
from claw.chat.routes import add_routes
from claw.chat.store import Store
from claw.chat.versions import Versions
from claw.config.schema import Tuning, VllmConfig
from claw.endpoint.routes import Endpoint
from claw.errors import ClawError
from claw.records import Group, Metrics, episodes_of
from claw.rewards.scorer import Reads
from claw.sources.source import Source
from claw.sources.stage import Stage
from claw.tracking.folder import RunFolder
from claw.web.access import check_address
from claw.web.server import Server

log = logging.getLogger(__name__)


class Chat(Source):
    def __init__(self, stage: Stage) -> None:
        self._stage, self.config = stage, stage.config
        chat, keep = self.config.env, stage.stack.enter_context
        if self.config.checkpoint.every != 1:
            raise ClawError("A chat saves every version before serving it. Leave checkpoint.every at 1.")
        if self.config.model.tuning is Tuning.full and isinstance(self.config.engine, VllmConfig):
            raise ClawError("A chat needs two versions at once, and vLLM holds one whole model. Use model.tuning=lora.")
        _check_reward(stage.reward_reads, chat.candidates)
        check_address(chat.host, "env.host")
        self._rules = Rules(chat.rules)
        self.server = keep(closing(Server(chat.host, chat.port, "env.port")))
        self.folder = RunFolder(stage.folder)
        self.store = keep(closing(Store(self.folder.path / "chat.db")))
        self.batches = Batches(self.store, self.config)
        self.versions = Versions(self.store, self.folder.checkpoints, self.config.checkpoint.keep)
        self._gate = Gate(chat.gate, stage.policy, stage.network, self.config.sampling.temperature)
        self._errands: SimpleQueue[tuple[str, Any, Future[Any]]] = SimpleQueue()
        self._rollback: tuple[int, Future[int]] | None = None

    def resume(self, step: int) -> int:
        self.folder.episodes_file.touch()
        self.folder.episodes_file.chmod(0o600)
        if self.store.give_up_on_crashes(step):
            log.warning("The run has stopped again and again in one update, so its turns are skipped.")
        return self.versions.settle(step)

    def open(self) -> None:
        stage, chat = self._stage, self.config.env
        stage.stack.enter_context(closing(Judging(self.store, stage.scorer, self.fail)))
        desk = Desk(self.store, self._rules, lambda: self.versions.step, Contests(stage.scorer, chat))
        app = Endpoint(stage.policy, self.config.sampling, chat.limits, desk.receive, self.fail).create_app(__name__)
        add_routes(app, self.store, self.status, self._between_steps)
        self.server.start(app, chat.limits.requests)
        stage.stack.callback(self.server.close)  # before the engine goes
        self.greet()

    def greet(self) -> None:
        log.info("%s", welcome.text(self.server.url, self._stage.policy, self.config.sampling.max_tokens))

    def collect(self, step: int) -> list[Group] | None:
        while not self.interrupted():
            self._run_errands()
            if self._rollback:
                return []
            self.store.give_up("expired", "created < ?", time.time() - self.config.env.idle_s)
            if not self.store.note("paused", False) and (turns := self.batches.take(step)):
                return groups_of(turns)
            time.sleep(POLL_S)
        return None

    def review(self, step: int, groups: Sequence[Group]) -> tuple[int, Metrics]:
        turns = {episode.task: episode.turns[0] for episode in episodes_of(groups)}
        version, metrics = self.versions.served, {}
        if self._rollback:
            outcome, detail, version = "rollback", f"From version {version}.", self._rollback[0]
            log.info("Step %d rolls back to version %d.", step, version)
        else:
            finding = self._gate.check(step, version)
            outcome, detail, metrics = "accepted" if finding.passed else "rejected", finding.detail, finding.metrics
            if finding.passed:
                version = step
                log.info("Version %d has passed the gate. %s", step, detail)
            else:
                log.warning("Update %d is not served. %s If this recurs, lower train.lr.", step, detail)
                for turn in turns.values():
                    turn.skipped = "rejected_by_gate"
        self.store.record_update(step, version, outcome, detail, turns)
        return version, metrics | {"policy_version": version, "time/sampler_idle": 0.0}

    def evaluate(self, version: int) -> list[Group]:
        return []

    def wanted_checkpoints(self) -> set[int]:
        return self.versions.wanted() | ({self._rollback[0]} if self._rollback else set())

    def settle(self, step: int) -> None:
        version = self.versions.settle(step)
        self.store.drop_samples(step - self.config.checkpoint.keep, step - self.config.train.max_lag)
        if self._rollback:
            self._rollback[1].set_result(version)
            self._rollback = None

    def status(self) -> dict[str, Any]:
        batch = {"ready": self.batches.ready(), "size": self.batches.size, "due_in_s": self.batches.seconds_left()}
        updates = self.versions.shown()  # first, so that the version is never behind the updates beside it
        return {
            "policy_version": self.versions.served,
            "turns": self.store.counts(),
            "batch": batch,
            "paused": self.store.note("paused", False),
            "model": self.config.model.path,
            "updates": updates,
        }

    def _between_steps(self, errand: str, argument: Any) -> Any:
        done: Future[Any] = Future()
        self._errands.put((errand, argument, done))
        return done.result()

    def _run_errands(self) -> None:
        while not (self._errands.empty() or self._rollback):
            errand, argument, done = self._errands.get()
            try:
                if errand == "rollback":
                    self._rollback = self.versions.target(argument), done
                else:
                    done.set_result(erase(argument, self.store, self.folder))
            except Exception as error:
                done.set_exception(error)


def _check_reward(reads: Reads, candidates: int) -> None:
    if Reads.siblings in reads and candidates == 1:
        raise ClawError("This reward compares several replies to one request. Set env.candidates=4.")
    if Reads.next_state in reads and candidates > 1:
        raise ClawError(
            "This reward reads what happened next, so it cannot choose among env.candidates. "
            "Use reward=relative, agentrm or function."
        )

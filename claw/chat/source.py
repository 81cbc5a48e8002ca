"""`env=chat`: serves the policy, and collects training batches from its conversations.

Request threads write turns into the database, two workers add verdicts and find lessons, and the loop's thread takes
batches. A request waits a moment for lessons that are being read. A rollback waits for the loop to be between two
steps, and a deletion for a step that is being recorded. Nothing else waits.
"""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

from claw.chat import welcome
from claw.chat.batches import FeedbackBatches
from claw.chat.gate import Gate, GateResult
from claw.chat.history import Rules
from claw.chat.lessons.book import Lesson, LessonBook
from claw.chat.lessons.forgetting import Forgetting
from claw.chat.lessons.listener import Listener
from claw.chat.lessons.prompt import with_lessons
from claw.chat.lessons.rehearsal import Rehearsal
from claw.chat.poller import POLL_S, Poller
from claw.chat.privacy import chat_key, make_private
from claw.chat.recorder import TurnRecorder
from claw.chat.rollbacks import Rollback, Rollbacks
from claw.chat.routes import add_routes
from claw.chat.scoring import CandidateRanker, TurnJudge
from claw.chat.storage.deletion import Deletions
from claw.chat.storage.store import Store
from claw.chat.storage.versions import Versions
from claw.components import Components
from claw.config.schema import Tuning, VllmConfig
from claw.config.sources import ChatConfig
from claw.endpoint.routes import Endpoint
from claw.errors import ClawError
from claw.records import Group, Metrics, episodes_of, turns_of
from claw.results.folder import RunFolder
from claw.rewards.scorer import Reads
from claw.runtime.http.access import check_address, require_key
from claw.runtime.http.server import Server
from claw.sources.source import Source

log = logging.getLogger(__name__)


class ChatSource(Source):
    def __init__(self, components: Components) -> None:
        super().__init__(components)
        self.env = chat = self.config.env_as(ChatConfig)
        keep = components.stack.enter_context
        _refuse_unfit(components, chat)
        self._rules = Rules(chat.rules)
        self.server = keep(closing(Server(chat.host, chat.port, "env.port")))
        self.folder = RunFolder(components.folder)
        if not self.folder.summary():  # it marks the folder as claw's, even if this start fails
            self.folder.write_summary({"status": "starting"})
        make_private(self.folder)
        self.key = keep(chat_key(self.folder.path, self.server.url))
        self.store = keep(closing(Store(self.folder.path / "chat.db")))
        self._deletions = Deletions(self.store, self.folder)
        self._deletions.release_files()  # finishes a deletion that a crash cut short
        self._feedback = FeedbackBatches(self.config, self.store)
        self.versions = Versions(self.store, self.folder.checkpoints, self.config.checkpoint.keep)
        self._gate = Gate(chat.gate, components.policy, components.weights, self.config.sampling.temperature)
        self.lessons = LessonBook(self.store, chat.lessons, lambda: self.versions.served)
        self._rehearsal = Rehearsal(self.config, self.lessons, components.policy)
        self._forgetting = Forgetting(self.store, self.versions)
        self._rollbacks = Rollbacks(self.versions, self._forgetting, self._rehearsal)
        self._rollback: Rollback | None = None  # that the step under way is
        self._lesson: Lesson | None = None  # that the step under way rehearses
        self._abandoned = False  # whether that rehearsal has given way to something else
        self._updating: str | None = None  # what the step under way learns from
        self._batch: list[Group] = []  # the loop holds this same list

    def resume(self, step: int) -> int:
        if self.store.skip_crashing_batch(step):
            log.warning("The run has stopped again and again in one update, so its turns are skipped.")
        return self._commit(step)

    def open(self) -> None:
        components, chat = self.components, self.env
        listener = Listener(self.store, self.lessons, components.scorer)
        for work in (TurnJudge(self.store, components.scorer).work, listener.work):
            components.stack.enter_context(closing(Poller(work, self.fail)))
        ranker = CandidateRanker(components.scorer, chat)
        recorder = TurnRecorder(self.store, self._rules, listener, lambda: self.versions.step, ranker)
        endpoint = Endpoint(
            components.policy, self.config.sampling, chat.limits, recorder.receive, self.fail, recorder.responses
        )
        app = endpoint.create_app(__name__)
        require_key(app, self.key, self.server.url)
        delete = partial(self._deletions.delete, recorder=recorder)
        add_routes(app, self.store, listener, self.status, self._rollbacks.ask, delete)
        self.server.start(app, chat.limits.requests)
        components.stack.callback(self.server.close)  # before the engine goes
        self.announce()

    def announce(self) -> None:
        if self.env.lessons and not self.components.scorer.finds_wishes:
            log.info("This reward finds no wishes in what users say, so lessons come only from the page or /lessons.")
        policy, max_tokens = self.components.policy, self.config.sampling.max_tokens
        log.info("%s", welcome.text(self.server.url, self.key, self.folder.path, policy, max_tokens))

    def collect(self, step: int) -> list[Group] | None:
        while not (self.interrupted() or self.components.spending.used_up()):
            self._rollback = self._rollbacks.take()
            if self._rollback:
                self._updating = None if self._rollback.asked else "forgetting"
                return []
            self.store.skip_waiting("expired", "created < ?", time.time() - self.env.idle_s)
            self.store.skip_lessons()
            groups = [] if self._paused() else self._next_batch(step)
            if groups:
                self._gate.prepare(self.versions.served)
                self._batch = groups
                return groups
            time.sleep(POLL_S)
        return None

    def rate_share(self, groups: Sequence[Group]) -> float:
        """Adam takes as long a step for one thumb as for a full batch. Its rule for smaller batches is the root."""
        return 1.0 if self._lesson else math.sqrt(len(groups) / self.config.train.tasks_per_step)

    def abandons_update(self) -> bool:
        """A rehearsal takes minutes, so it gives way to a stop, a pause, a rollback and the end of its lesson."""
        if self._lesson and not self._abandoned:
            gone = self.store.update_spoilt or all(lesson.id != self._lesson.id for lesson in self.lessons.all())
            self._abandoned = gone or self._rollbacks.due() or self._paused() or self.interrupted()
        return self._abandoned

    def choose_version(self, step: int, groups: Sequence[Group]) -> tuple[int, Metrics]:
        version = self.versions.served
        result = self._examine(step)
        self._deletions.hold_files()
        if self._rollback:
            outcome, detail = "rollback", self._rollbacks.go_back(self._rollback)
            version = self._rollback.version
            log.info("Step %d rolls back to version %d. %s", step, version, detail)
        elif self.store.update_spoilt or self._abandoned:
            outcome = "rejected"
            detail = result.detail if self._abandoned else "It learned from something that was deleted meanwhile."
            self.store.release(step)
            self._batch.clear()  # so that none of it is recorded, here or in W&B
            if self._lesson:
                self.lessons.set_tries(self._lesson.tries, self._lesson)  # this try does not count
            log.info("Update %d is undone. %s", step, detail)
        elif result.passed:
            outcome, detail, version = "accepted", result.detail, step
            log.info("Version %d has passed the gate. %s", step, detail)
        else:
            outcome, detail = "rejected", result.detail
            remedy = "The lesson stays in the prompt." if self._lesson else "If this recurs, lower train.lr."
            log.warning("Update %d is not served. %s %s", step, detail, remedy)
            for turn in turns_of(groups):
                turn.skipped = "rejected_by_gate"
        turns = {one.task: one.turns[0] for one in episodes_of(groups) if not one.turns[0].rehearsed}
        self.store.record_update(step, version, outcome, detail, turns)
        return version, result.metrics | {"policy_version": version, "time/sampler_idle": 0.0}

    def evaluate(self, version: int) -> list[Group]:
        return []

    def wanted_checkpoints(self) -> set[int]:
        wanted = self.versions.wanted() | self._forgetting.versions_before()
        return wanted | {self._rollback.version} if self._rollback else wanted

    def end_step(self, step: int) -> None:
        version = self._commit(step)
        oldest_needed = self._forgetting.oldest_needed(step - self.config.checkpoint.keep)
        self.store.drop_samples(oldest_needed, step - self.config.train.max_lag)
        self._deletions.release_files()
        if self._rollback and self._rollback.asked:
            self._rollback.asked.set_result(version)
        self._rollback = self._updating = None

    def status(self) -> dict[str, Any]:
        size = self.config.train.tasks_per_step
        batch = {"ready": self.ready(), "size": size, "due_in_s": self._feedback.due_in_s()}
        updates = self.versions.shown()  # first, so that the version is never behind the updates beside it
        return {
            "policy_version": self.versions.served,
            "turns": self.store.counts(),
            "batch": batch,
            "paused": self._paused(),
            "updating": self._updating or self._work_due(),
            "model": self.config.model.path,
            "updates": updates,
        }

    def ready(self) -> int:
        return self._feedback.ready(self.versions.step + 1)

    def _paused(self) -> bool:
        return self.store.note("paused", False)

    def _work_due(self) -> str | None:
        if self._forgetting.due():
            return "forgetting"
        if self._paused():
            return None
        if self._forgetting.oldest_undone():
            return "feedback"
        return "lessons" if self._rehearsal.next_lesson() else None

    def _commit(self, step: int) -> int:
        version = self.versions.commit_step(step)
        self.lessons.keep_versions([kept for kept in self.folder.checkpoints.steps() if kept <= step])
        return version

    def _next_batch(self, step: int) -> list[Group]:
        """Users' turns come first, since they grow too old."""
        with self.store.lock:  # no deletion is half done while the flag is cleared
            self.store.update_spoilt = False
        self._lesson, self._abandoned = None, False
        groups = self._feedback.take(step, bool(self._work_due())) or self._forgetting.batch(step)
        if not groups:
            return self._rehearse()
        self._updating = "feedback"
        for episode in episodes_of(groups):
            (turn,) = episode.turns
            # The teacher is the base model, which would otherwise teach the policy to forget or ignore the lessons.
            followed = [lesson.text for lesson in self.lessons.followed_in(episode.task)]
            turn.teacher_messages = with_lessons(turn.messages, followed) if followed else None
            turn.completion = turn.completion.cut(self.config.sampling.max_tokens)  # or a long reply would dominate
        return groups

    def _rehearse(self) -> list[Group]:
        self._lesson = lesson = self._rehearsal.next_lesson()
        groups = self._rehearsal.batch(lesson, self.abandons_update) if lesson else []
        if lesson and groups:
            self._updating = "lessons"
            self.lessons.set_tries(lesson.tries + 1, lesson)  # now, or one that crashes the run would never end
        return groups

    def _examine(self, step: int) -> GateResult:
        if self._rollback or self.abandons_update():
            return GateResult(False, "The rehearsal was cut short.", {})
        limits = self.env.rehearsal if self._lesson else self.env.gate
        result = self._gate.check(step, self.versions.served, limits.max_drift_nats)
        if not result.passed:
            return result
        if self._lesson:
            exam = self._rehearsal.examine(self._lesson, step, self.versions.served)
        else:
            exam = self._rehearsal.review(step, self.versions.served)
        return GateResult(exam.passed, f"{exam.detail} {result.detail}".strip(), result.metrics | exam.metrics)


def _refuse_unfit(components: Components, chat: ChatConfig) -> None:
    config = components.config
    if config.checkpoint.every != 1:
        raise ClawError("A chat saves every version before serving it. Leave checkpoint.every at 1.")
    if config.model.tuning is Tuning.full and isinstance(config.engine, VllmConfig):
        raise ClawError("A chat needs two versions at once, and vLLM holds one whole model. Use model.tuning=lora.")
    if Reads.siblings in components.reward_reads and chat.candidates == 1:
        raise ClawError("This reward compares several replies to one request. Set env.candidates=4.")
    if Reads.next_state in components.reward_reads and chat.candidates > 1:
        problem = "This reward reads what happened next, so it cannot choose among env.candidates."
        raise ClawError(f"{problem} Use reward=relative, agentrm or function.")
    check_address(chat.host, "env.host")

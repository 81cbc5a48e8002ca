"""Serves the policy to agent programs, and hands the loop the episodes that they end."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from claw.agents.command import Command
from claw.agents.rounds import AssignedRound, Assignment, OpenRound, Round
from claw.agents.routes import add_episode_routes, admit_call
from claw.agents.sessions import Sessions
from claw.agents.tasks import TaskFiles
from claw.compat import agentjet
from claw.components import Components
from claw.config.sources import ProgramsConfig
from claw.endpoint.routes import Endpoint
from claw.engines.engine import EXPLORER
from claw.errors import ClawError
from claw.learn.search import Attempt
from claw.records import Group, Metrics, turns_of
from claw.runtime.http.access import check_address
from claw.runtime.http.server import Server
from claw.seeds import derive_seed
from claw.sources.buffer import Buffer
from claw.sources.surveyed import open_tasks
from claw.sources.task_source import TaskSource

log = logging.getLogger(__name__)

MAX_FIRST_FAILURES = 12


class ProgramSource(TaskSource):
    def __init__(self, components: Components) -> None:
        self.env = env = components.config.env_as(ProgramsConfig)
        super().__init__(components, env.parallel)
        keep = components.stack.enter_context
        if env.command is not None and not env.tasks:
            raise ClawError("env.command needs tasks to run on. Set env.tasks to a file.")
        if (env.test_tasks or env.test_split) and not env.tasks:
            raise ClawError("A test set needs env.tasks too. Programs with their own tasks hold out their own.")
        check_address(env.host, "env.host")
        self._command = Command(env) if env.command is not None else None
        self._files = files = TaskFiles(env, env.tasks, self.config.eval.split_by) if env.tasks else None
        if files:
            self.tasks = open_tasks(files.listing(), None, components.config)
        usual_port = 0 if env.command else agentjet.PORT
        port = usual_port if env.port is None else env.port
        self.server = keep(closing(Server(env.host, port, "env.port")))
        self._sessions = sessions = Sessions(self.config, f"{self.server.url}/v1")
        self._open_round = OpenRound(self.config)
        self._step: int | None = None
        self._scorer = components.scorer
        limits = replace(env.limits, requests=max(env.limits.requests, sessions.places))  # a call for each episode
        endpoint = Endpoint(components.policy, self.config.sampling, limits, sessions.receive, self.fail)
        app = endpoint.create_app(__name__, own_key=partial(admit_call, sessions))
        add_episode_routes(app, sessions, env.timeout_s)
        agentjet.add_engine_routes(
            app, sessions, self.config.train, lambda: self._open_round.completed, lambda: self._step
        )
        self.server.start(app, limits.requests + sessions.places)
        keep(closing(self.server))  # before the engine goes
        if self._command:
            keep(closing(self._command)).start(self._sessions)
        else:
            log.info("Waiting for agent programs at %s", self.server.url)

    def resume(self, step: int) -> int:
        self._step = step
        return step

    def collect(self, step: int) -> list[Group] | None:
        self._step = step - 1
        if self._files:
            return super().collect(step)
        with self._sessions.lock:
            self._open_round.begin(step)
        if not self._run_round(self._open_round):
            return None
        with self._sessions.lock:
            groups = self._open_round.groups()
        # An update may always fall inside an episode, and its group may then wait for its other episodes.
        max_lag = max(1, self.config.train.max_lag) + self.env.group_wait_steps
        return Buffer(self.config, step, self._scored(groups), max_lag).groups

    def choose_version(self, step: int, groups: Sequence[Group]) -> tuple[int, Metrics]:
        if self._files:
            return super().choose_version(step, groups)
        return step, {"eval/version": step - 1}

    def evaluation_due(self, step: int) -> bool:
        """The programs' own evaluations are reported at every step, so that each figure is one version's."""
        return not self._files or super().evaluation_due(step)

    def evaluate(self, version: int) -> list[Group]:
        if self._files:
            return super().evaluate(version)
        with self._sessions.lock:
            groups = self._open_round.evaluations()
        return self._scored(groups)

    def attempt(self, attempts: Sequence[Attempt], label: object, evaluated: int | None = None) -> list[Group] | None:
        assert self._files
        assignments = []
        is_evaluation = evaluated is not None
        for group, attempt in enumerate(attempts):
            row = self._files.task(attempt.task.seed)
            number = self._files.number(attempt.task.seed)
            version = EXPLORER if attempt.is_faded else evaluated
            for place in range(attempt.size):
                seed = derive_seed(self.config.seed, label, group, place)
                assignments.append(Assignment(row, seed, is_evaluation, version, number, group, attempt.temperature))
        round_ = AssignedRound(assignments, self.env.retries)
        if not self._run_round(round_):
            return None
        groups = round_.groups()
        for attempt, played in zip(attempts, groups, strict=True):
            for turn in turns_of([played]):
                turn.shows = attempt.task.names
        return self._scored(groups)

    def _run_round(self, round_: Round) -> bool:
        """After a stop is asked for, it waits only for the programs that claw runs. Others might never finish."""

        def should_continue() -> bool:
            stopping = self.interrupted()
            failures = self._sessions.first_failures or []
            if self._command and len(failures) >= MAX_FIRST_FAILURES:
                raise ClawError(f"The first {len(failures)} episodes all failed. {failures[-1].detail}")
            return self._command is not None or not stopping

        return self._sessions.run_round(round_, should_continue)

    def _scored(self, groups: list[Group]) -> list[Group]:
        self._scorer.score(groups)
        return groups

"""Serves the policy to agent programs, and hands the loop the episodes that they end."""

import logging
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from flask import Flask

from claw.endpoint.routes import Endpoint
from claw.errors import ClawError
from claw.programs.command import Command
from claw.programs.desk import Desk
from claw.programs.rounds import Handout, Intake, Round, Seat
from claw.programs.routes import add_episode_routes, admit_call, watch_calls
from claw.programs.tasks import TaskFiles
from claw.records import Group
from claw.seeds import derive_seed
from claw.sources.played import Played
from claw.sources.stage import Stage
from claw.sources.tasks import Task, Tasks
from claw.web.access import check_address
from claw.web.server import Server

log = logging.getLogger(__name__)

AGENTJET_PORT = 10086
MAX_FIRST_FAILURES = 12


class Programs(Played):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        env, keep = stage.config.env, stage.stack.enter_context
        if env.command is not None and not env.tasks:
            raise ClawError("env.command needs tasks to run on. Set env.tasks to a file.")
        if stage.config.train.max_lag and not env.tasks:
            raise ClawError("train.max_lag needs env.tasks. Programs with their own tasks have env.group_wait_steps.")
        if (env.test_tasks or env.test_split) and not env.tasks:
            raise ClawError("A test set needs env.tasks too. Programs with their own tasks hold out their own.")
        check_address(env.host, "env.host")
        self._command = Command(env) if env.command is not None else None
        self._files = files = TaskFiles(env, env.tasks) if env.tasks else None
        if files:
            self.tasks = Tasks(lambda seeds: list(map(files.start, seeds)), stage.config, files.test_seeds)
        port = env.port if env.port is not None else 0 if env.command else AGENTJET_PORT
        self.server = keep(closing(Server(env.host, port, "env.port")))
        self._desk, self._intake = Desk(stage.config, f"{self.server.url}/v1"), Intake(stage.config)
        self._step: int | None = None
        self._scorer = stage.scorer
        self.server.start(self._create_app(stage), env.limits.requests + env.parallel)
        keep(closing(self.server))  # before the engine goes
        if self._command:
            keep(closing(self._command)).start(self._desk)
        else:
            log.info("Waiting for agent programs at %s", self.server.url)

    def resume(self, step: int) -> int:
        self._step = step
        return step

    def collect(self, step: int) -> list[Group] | None:
        self._step = step - 1
        if self._files:
            return super().collect(step)
        self._intake.step = step
        return self._scored(self._desk.take(self._intake.groups)) if self._hold(self._intake) else None

    def evaluate(self, version: int) -> list[Group]:
        return super().evaluate(version) if self._files else self._scored(self._desk.take(self._intake.evaluations))

    def _create_app(self, stage: Stage) -> Flask:
        env, desk = self._config.env, self._desk
        endpoint = Endpoint(stage.policy, self._config.sampling, env.limits, desk.receive, self.fail)
        app = endpoint.create_app(__name__, own_key=partial(admit_call, desk))
        watch_calls(app)
        add_episode_routes(app, desk, env.timeout_s, lambda: self._step)
        return app

    def play(self, tasks: Sequence[Task], size: int, label: object, evaluated: int | None = None) -> list[Group] | None:
        assert self._files
        seats = []
        for group, task in enumerate(tasks):
            row, number = self._files.task(task.seed), self._files.number(task.seed)
            seeds = (derive_seed(self._config.seed, label, group, place) for place in range(size))
            seats += [Seat(row, seed, evaluated is not None, evaluated, number, group) for seed in seeds]
        handout = Handout(seats, self._config.env.retries)
        return self._scored(handout.groups()) if self._hold(handout) else None

    def _hold(self, round_: Round) -> bool:
        """claw's own programs finish the step when a stop is asked for. Other people's might never."""

        def go_on() -> bool:
            stopping, failures = self.interrupted(), self._desk.first_failures or []
            if self._command and len(failures) >= MAX_FIRST_FAILURES:
                raise ClawError(f"The first {len(failures)} episodes all failed. {failures[-1].detail}")
            return self._command is not None or not stopping

        return self._desk.hold(round_, go_on)

    def _scored(self, groups: list[Group]) -> list[Group]:
        self._scorer.score(groups)
        return groups

"""Environments that each run in a process of their own, so that one that freezes or crashes it harms no other."""

import json
import logging
from collections.abc import Callable
from functools import cache
from typing import Any

from claw.config.commands import ServerConfig
from claw.envs.base import Environment, Observation, Transition
from claw.envs.hosting.registry import Registry
from claw.envs.hosting.wire import EnvError
from claw.errors import ClawError
from claw.runtime.user_functions import IMPORT_S
from claw.runtime.workers import WorkerLostError, Workers

log = logging.getLogger(__name__)


_own: list[Environment] = []  # in a worker, its one environment


class IsolatedEnvs:
    """Builds them. Their processes are forked from one that has imported their classes."""

    def __init__(self, config: ServerConfig) -> None:
        self._registered, self._timeout_s = json.dumps([config.envs, config.options]), config.timeout_s
        self._workers = Workers(__name__, patience_s=0, preload=self._registered)
        self._workers.call(IMPORT_S, _nothing)

    def build(self, config: Any, kind: type[Environment]) -> Environment:
        worker = self._workers.take()
        assert worker  # the pool has no limit

        def call(function: Callable[..., Any], *arguments: Any) -> Any:
            try:
                return worker.call(self._timeout_s, function, *arguments)
            except WorkerLostError:
                raise EnvError("env_error", 500, "The environment ended its process, as by a crash.") from None
            except TimeoutError:
                raise EnvError.timeout(self._timeout_s) from None

        def end() -> None:
            try:
                if worker.ready:  # one that timed out has been killed
                    call(_close)
            finally:
                worker.close()
                self._workers.give_back(worker)

        try:
            call(_build, self._registered, config)
        except BaseException:
            end()
            raise
        return Isolated(kind, lambda name, *arguments: call(_use, name, *arguments), end)


class Isolated(Environment):
    """Stands for an environment of this `kind` in a worker."""

    def __init__(self, kind: type[Environment], use: Callable[..., Any], end: Callable[[], None]) -> None:
        self.kind, self._use, self._end = kind, use, end

    system_prompt = property(lambda self: self._use("system_prompt"))

    def reset(self, seed: int) -> Observation:
        return self._use("reset", seed)

    def start(self, task: dict[str, Any]) -> Observation:
        return self._use("start", task)

    def step(self, reply: str) -> Transition:
        return self._use("step", reply)

    def reference_reply(self) -> str | None:
        return self._use("reference_reply")

    def final_reward(self) -> float:
        return self._use("final_reward")

    def close(self) -> None:
        self._end()


def kind_of(env: Environment) -> type[Environment]:
    return env.kind if isinstance(env, Isolated) else type(env)


@cache
def preload(registered: str) -> Registry:
    return Registry(*json.loads(registered))


def _nothing() -> None:
    """Returns once the classes are imported."""


def _build(registered: str, config: Any) -> None:
    _own[:] = [_explained(lambda: preload(registered).build(config), passed=ClawError)]


def _close() -> None:
    for env in _own:  # none, if building it failed
        _explained(env.close)


def _use(name: str, *arguments: Any) -> Any:
    def use() -> Any:
        found = getattr(_own[0], name)
        return found(*arguments) if callable(found) else found

    return _explained(use)


def _explained(act: Callable[[], Any], passed: type[Exception] = EnvError) -> Any:
    """The user's own exception might not survive pickling."""
    try:
        return act()
    except passed:
        raise
    except (Exception, SystemExit) as error:
        log.exception("An environment raised")
        raise EnvError.of(error) from None

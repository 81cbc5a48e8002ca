"""The client of the environment server. After a fault, it replays the lost episode up to where it was."""

import json
import logging
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

from claw.config.checks import flatten, typed
from claw.config.commands import ServerConfig
from claw.config.lent import LENT
from claw.config.schema import EnvConfig
from claw.envs.base import Observation, Transition
from claw.envs.hosting import registry, wire
from claw.envs.hosting.pool import EnvPool
from claw.envs.hosting.replay import Move, replay
from claw.envs.hosting.server import create_app
from claw.errors import ClawError
from claw.records import Failure
from claw.runtime.http.access import api_key
from claw.runtime.http.server import Server
from claw.runtime.placement import CLAW, HOST, PORT, Launch, Placement
from claw.runtime.service import ManagedServer, Service

log = logging.getLogger(__name__)

START_TIMEOUT_S = 60
UNLIMITED = 10**9
ISOLATE_AFTER = 2  # deaths of a server. A single one is seldom an environment's doing


class Route(NamedTuple):
    path: str
    request_key: str
    response_key: str
    unpack: Callable[[Any], Any]


RESET = Route("/batch/reset", "ids2seeds", "results", lambda result: wire.unpack_observation(result[0]))
STEP = Route("/batch/step", "ids2actions", "results", wire.unpack_step)
REWARD = Route("/batch/reward", "env_ids", "rewards", float)
SYSTEM_PROMPT = Route("/batch/system_prompt", "env_ids", "system_prompts", str)


@dataclass
class RemoteEnv:
    """One environment on the server, and its episode so far."""

    name: str
    task: int | dict[str, Any] = 0
    start: Observation | Failure | None = None
    moves: list[Move] = field(default_factory=list)


class RemoteEnvs:
    """A batch of environments on one or more servers. Each has a slot number, and is reused across episodes."""

    def __init__(self, config: EnvConfig, placement: Placement, name: str = "") -> None:
        self._config = config
        self.replays = registry.replays(config._target_)
        self._envs: dict[int, RemoteEnv] = {}
        self._taken: set[int] = set()
        self._lock = threading.Lock()
        self._services: list[Service] = []
        with ExitStack() as stack:
            url = config.url or (_serve_here(config, stack) if config._target_ in LENT else None)
            for number in range(1 if url else config.servers):
                where = url or _managed(config, placement, _launch(config, name, number))
                service = Service("The environment server", where, config.timeout_s + 30, "env", api_key())
                self._services.append(stack.enter_context(closing(service)))
            for service in self._services:
                service.ready()
            self._stack = stack.pop_all()

    @contextmanager
    def slots(self, wanted: int) -> Iterator[list[int]]:
        """Reserves the lowest slot numbers that no other thread is using."""
        with self._lock:
            numbers = list(islice((slot for slot in count() if slot not in self._taken), wanted))
            self._taken.update(numbers)
        try:
            yield numbers
        finally:
            with self._lock:
                self._taken.difference_update(numbers)

    def reset(self, tasks: Mapping[int, int | dict[str, Any]]) -> dict[int, Observation | Failure]:
        self._create(slot for slot in tasks if slot not in self._envs)
        starts = self._call(RESET, tasks)
        for slot, start in starts.items():
            self._envs[slot] = RemoteEnv(self._envs[slot].name, tasks[slot], start)
        return starts

    def starts(self, seeds: Sequence[int]) -> list[Observation | Failure]:
        """Returns the first observation of each seed's task."""
        with self.slots(min(len(seeds), self._config.parallel)) as slots:
            batches = (dict(zip(slots, seeds[at:], strict=False)) for at in range(0, len(seeds), len(slots)))
            return [start for batch in batches for start in self.reset(batch).values()]

    def step(self, replies: Mapping[int, str]) -> dict[int, Transition | Failure]:
        steps = self._call(STEP, replies)
        for slot, step in steps.items():
            if isinstance(step, Transition):
                self._envs[slot].moves.append(Move.of_step(replies[slot], step))
        return steps

    def system_prompts(self, slots: Iterable[int]) -> dict[int, str | Failure]:
        return self._call(SYSTEM_PROMPT, dict.fromkeys(slots))

    def final_rewards(self, slots: Iterable[int]) -> dict[int, float | Failure]:
        return self._call(REWARD, dict.fromkeys(slots))

    def close(self) -> None:
        if self._config.url:
            with suppress(ClawError):
                self._services[0].post("/batch/close", {"env_ids": [slot.name for slot in self._envs.copy().values()]})
        self._stack.close()

    def _call(self, route: Route, arguments: Mapping[int, Any]) -> dict[int, Any]:
        """After a failure, rebuilds the environment and asks again. One that still fails is left rebuilt."""
        deaths, retries = self._deaths(), self._config.retries
        results = self._send(route, arguments)
        while True:
            failed = [slot for slot, result in results.items() if isinstance(result, Failure)]
            self._rebuild(failed)  # it was dropped after a timeout, or may be corrupt after an error
            # An episode's retries are not spent on a server that another episode may have brought down.
            if deaths == self._deaths():
                retries -= 1
            deaths = self._deaths()
            if not failed or retries < 0 or not (route is RESET or self.replays):
                return results
            ready = failed if route is RESET else self._restore(failed)
            results |= self._send(route, {slot: arguments[slot] for slot in ready})

    def _deaths(self) -> int:
        """The servers' deaths, up to the one after which they isolate their environments."""
        return sum(min(service.deaths, ISOLATE_AFTER) for service in self._services)

    def _restore(self, slots: list[int]) -> list[int]:
        """Brings new environments to where their episodes were. Returns the slots in which that worked."""
        envs = {slot: self._envs[slot] for slot in slots}
        starts = self._send(RESET, {slot: env.task for slot, env in envs.items()})
        moves = {slot: env.moves for slot, env in envs.items() if starts[slot] == env.start}
        replayed = replay(partial(self._send, STEP), moves)
        return [slot for slot, steps in replayed.items() if not isinstance(steps, Failure)]

    def _rebuild(self, slots: list[int]) -> None:
        with suppress(ClawError):  # if this fails, the environment's next call fails too, and rebuilds it again
            self._create(slots)

    def _create(self, slots: Iterable[int]) -> None:
        config = {"env_name": self._config._target_, "env_config": self._config.options}

        def create(service: Service, names: dict[int, str]) -> dict[int, Any]:
            service.post("/environments", {"ids2configs": dict.fromkeys(names.values(), config)})
            return {}

        self._on_each_server(slots, create)

    def _send(self, route: Route, arguments: Mapping[int, Any]) -> dict[int, Any]:
        def send(service: Service, names: dict[int, str]) -> dict[int, Any]:
            by_name = {name: arguments[slot] for slot, name in names.items()}
            content = list(by_name) if route.request_key == "env_ids" else by_name
            headers = {"Idempotency-Key": uuid.uuid4().hex}
            answer = service.post(route.path, {route.request_key: content}, headers).json()
            return {slot: _result_in(answer, route, name) for slot, name in names.items()}

        results = self._on_each_server(arguments, send)
        return {slot: results[slot] for slot in arguments}

    def _on_each_server(self, slots: Iterable[int], ask: Callable[..., dict[int, Any]]) -> dict[int, Any]:
        by_server: dict[Service, dict[int, str]] = defaultdict(dict)
        for slot in slots:
            name = self._envs.setdefault(slot, RemoteEnv(uuid.uuid4().hex)).name
            by_server[self._services[slot % len(self._services)]][slot] = name
        with ThreadPoolExecutor(len(self._services)) as threads:
            answers = (threads.map if len(by_server) > 1 else map)(ask, by_server, by_server.values())
            return {slot: result for answer in answers for slot, result in answer.items()}


def _result_in(answer: dict[str, Any], route: Route, name: str) -> Any:
    error = answer.get("errors", {}).get(name)
    if error:
        return Failure(error["cause"], error["error"])
    try:
        return route.unpack(answer[route.response_key][name])
    except ClawError as unreadable:
        return Failure("bad_picture", str(unreadable))


def _managed(config: EnvConfig, placement: Placement, launch: Launch) -> ManagedServer:
    if not registry.find_class(config._target_).may_freeze(config.options):
        return ManagedServer(placement, launch, START_TIMEOUT_S)
    return ManagedServer(placement, launch, START_TIMEOUT_S, more_arguments=_isolating)


def _isolating(deaths: int) -> list[str]:
    if deaths < ISOLATE_AFTER:
        return []
    if deaths == ISOLATE_AFTER:
        remedy = "Each now gets a process of its own. After a freeze, the log shows the line where each thread stood."
        log.warning("An environment may be freezing or crashing its server. %s", remedy)
    return ["isolate=true"]


def _launch(config: EnvConfig, name: str, number: int) -> Launch:
    settings: dict[str, Any] = _server_settings(config) | {"isolate": config.isolate, "exit_if_frozen": True}
    options = json.dumps(settings.pop("options")["own"], ensure_ascii=False)
    arguments = {"host": HOST, "port": PORT, "options.own": options} | dict(flatten(settings))
    command = [*CLAW, "serve-env", *(f"{key}={value}" for key, value in arguments.items())]
    log_name = f"env-{name}-{number}" if name else f"env-{number}"
    return Launch(log_name, command, port=config.port and config.port + number, port_key="env.port")


def _serve_here(config: EnvConfig, stack: ExitStack) -> str:
    """The same server on threads of this process, for a class that no other process can import. Returns its URL."""
    settings = typed(ServerConfig, _server_settings(config))
    pool = EnvPool(settings)
    stack.callback(pool.close_all)
    server = stack.enter_context(closing(Server(settings.host, config.port, "env.port")))
    server.start(create_app(pool), settings.limits.requests)
    return server.url


def _server_settings(config: EnvConfig) -> dict[str, Any]:
    local = registry.find_class(config._target_).local_options
    requests = 2 * config.parallel + 2  # training may go on beside an evaluation
    return {
        "timeout_s": config.timeout_s,
        "workers": config.parallel,
        "idle_s": UNLIMITED,
        "limits": {"requests": requests, "requests_per_s": UNLIMITED},
        "envs": {"own": config._target_},
        "options": {"own": {key: value for key, value in config.options.items() if key in local}},
    }

"""Plays episodes on a batch server. An episode that is lost to a fault is replayed up to where it was."""

import json
import sys
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from claw import web
from claw.config.schema import EnvConfig
from claw.envs import registry, wire
from claw.envs.base import Observation, Transition
from claw.errors import ClawError
from claw.records import Failure
from claw.services import Child, Service, claim_port

START_TIMEOUT_S = 60
NEVER_S = 10**9

# operation -> its route, and the keys of its request and of its answer
ROUTES = {
    "reset": ("/batch/reset", "ids2seeds", "results"),
    "step": ("/batch/step", "ids2actions", "results"),
    "reward": ("/batch/reward", "env_ids", "rewards"),
    "system_prompt": ("/batch/system_prompt", "env_ids", "system_prompts"),
}


@dataclass
class Seat:
    """One environment on the server, and the moves that led to its present state."""

    name: str
    moves: list[tuple[str, Any, Any]] = field(default_factory=list)  # (operation, argument, what it showed)


class RemoteEnvs:
    """Environments are addressed by seat number, and reused from one episode to the next."""

    def __init__(self, config: EnvConfig, folder: Path) -> None:
        self._config = config
        self._seats: dict[int, Seat] = {}
        url, child = (config.url, None) if config.url else _start_server(config, folder)
        patience = config.timeout_s + 30, START_TIMEOUT_S
        self._service = Service("The environment server", url, child, *patience, "env", web.credentials())

    def reset(self, tasks: Mapping[int, int | dict[str, Any]]) -> dict[int, Observation | Failure]:
        self._create(seat for seat in tasks if seat not in self._seats)
        for seat in tasks:
            self._seats[seat].moves = []
        results = self._call("reset", tasks)
        if any(not isinstance(r, Failure) and wire.IMAGES in r[0] for r in results.values()):
            raise ClawError("The environment shows pictures, and claw's policies read text. Set env.render_mode=text.")
        return {seat: r if isinstance(r, Failure) else wire.unpack_observation(r[0]) for seat, r in results.items()}

    def starts(self, seeds: Sequence[int]) -> list[Observation | Failure]:
        """How these tasks begin."""
        seats = self._config.parallel
        batches = (dict(enumerate(seeds[first : first + seats])) for first in range(0, len(seeds), seats))
        return [start for batch in batches for start in self.reset(batch).values()]

    def step(self, replies: Mapping[int, str]) -> dict[int, Transition | Failure]:
        results = self._call("step", replies)
        return {seat: r if isinstance(r, Failure) else wire.unpack_step(r) for seat, r in results.items()}

    def system_prompts(self, seats: Iterable[int]) -> dict[int, str | Failure]:
        return self._call("system_prompt", dict.fromkeys(seats))

    def final_rewards(self, seats: Iterable[int]) -> dict[int, float | Failure]:
        return self._call("reward", dict.fromkeys(seats))

    def close(self) -> None:
        with suppress(ClawError):
            self._service.post("/batch/close", {"env_ids": [seat.name for seat in self._seats.values()]})
        self._service.close()

    def _call(self, operation: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        results = self._send(operation, arguments)
        for _ in range(self._config.retries):
            if failed := [seat for seat, result in results.items() if isinstance(result, Failure)]:
                results |= self._send(operation, {seat: arguments[seat] for seat in self._replay(failed)})
        for seat, result in results.items():
            if isinstance(result, Failure):
                self._rebuild([seat])  # a late environment was dropped, and a broken one is not to be trusted
            elif operation in ("reset", "step"):
                self._seats[seat].moves.append((operation, arguments[seat], result[0]))
        return results

    def _replay(self, seats: list[int]) -> list[int]:
        """Rebuilds the environments and repeats their moves. Gives those that showed the same as before."""
        self._rebuild(seats)
        for index in range(max(len(self._seats[seat].moves) for seat in seats)):
            due = {seat: self._seats[seat].moves[index] for seat in seats if index < len(self._seats[seat].moves)}
            results = self._send("step" if index else "reset", {seat: move[1] for seat, move in due.items()})
            astray = [seat for seat, r in results.items() if isinstance(r, Failure) or r[0] != due[seat][2]]
            seats = [seat for seat in seats if seat not in astray]
        return seats

    def _rebuild(self, seats: list[int]) -> None:
        with suppress(ClawError):  # one that cannot be made just now fails its next call, and is tried again then
            self._create(seats)

    def _create(self, seats: Iterable[int]) -> None:
        names = [self._seats.setdefault(seat, Seat(uuid.uuid4().hex)).name for seat in seats]
        if names:
            config = {"env_name": self._config._target_, "env_config": self._config.options}
            self._service.post("/environments", {"ids2configs": dict.fromkeys(names, config)})

    def _send(self, operation: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        if not arguments:
            return {}
        route, asked, answered = ROUTES[operation]
        names = {seat: self._seats[seat].name for seat in arguments}
        content = list(names.values()) if asked == "env_ids" else {names[seat]: a for seat, a in arguments.items()}
        answer = self._service.post(route, {asked: content}, {"Idempotency-Key": uuid.uuid4().hex}).json()
        failures = {name: Failure(error["cause"], error["error"]) for name, error in answer.get("errors", {}).items()}
        return {seat: failures.get(name) or answer[answered][name] for seat, name in names.items()}


def _start_server(config: EnvConfig, folder: Path) -> tuple[str, Child]:
    port, local = claim_port(config.port, "env.port"), registry.find_class(config._target_).local_options
    options = json.dumps({key: value for key, value in config.options.items() if key in local}, ensure_ascii=False)
    settings: dict[str, Any] = {"port": port, "timeout_s": config.timeout_s, "workers": config.parallel}
    settings |= {"idle_s": NEVER_S, "envs.own": config._target_, "options.own": options}
    command = [sys.executable, "-m", "claw", "serve-env", *(f"{key}={value}" for key, value in settings.items())]
    return f"http://127.0.0.1:{port}", Child(command, folder / "logs" / "env.log", {})

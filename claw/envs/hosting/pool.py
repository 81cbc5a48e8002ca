"""Holds the server's environments. Every operation is a batch, in which each one succeeds or fails separately."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic_core import from_json, to_json

from claw.config.commands import ServerConfig
from claw.envs.base import Environment, Transition
from claw.envs.from_file import FileEnvironment
from claw.envs.hosting import wire
from claw.envs.hosting.isolated import IsolatedEnvs, kind_of
from claw.envs.hosting.registry import Registry
from claw.envs.hosting.wire import EnvError
from claw.errors import ClawError
from claw.runtime.deadline import run_with_deadline
from claw.seeds import SEED_LIMIT

log = logging.getLogger(__name__)

SWEEPS_PER_IDLE = 10
FORKING_S = 25.0  # more for an isolated batch, whose environments are each timed alone. A run waits 30 s more


@dataclass
class LiveEnv:
    """One that is idle goes to sleep: it is closed, and is built and replayed when it is next used."""

    env: Environment
    used: float
    config: Any
    asleep: bool = False
    moves: list[Any] = field(default_factory=list)  # the episode's seed, and then its replies
    seen: bytes = b""  # what the last of those gave
    lock: threading.Lock = field(default_factory=threading.Lock)
    playing: bool = False
    last_step: tuple[str | None, Any] = (None, None)  # its idempotency key, and its result or error


class EnvPool:
    """The live environments, by id. Each method returns a result or an EnvError for every id."""

    def __init__(self, config: ServerConfig) -> None:
        self.config, self.registry = config, Registry(config.envs, config.options)
        self._isolated = IsolatedEnvs(config) if config.isolate else None
        self.slots: dict[str, LiveEnv] = {}
        self._admitting = threading.Lock()
        self._building = 0  # environments that have room, and no slot yet
        self._swept = time.monotonic()

    def create(self, configs: Mapping[str, Any]) -> dict[str, Any]:
        with self._room_for(sum(name not in self.slots for name in configs)):
            built = self._each(configs, lambda _, config: self._build(config))
            fresh = {name: env for name, env in built.items() if isinstance(env, Environment)}
            self.close(dict.fromkeys(fresh))
            for name, env in fresh.items():
                self.slots[name] = LiveEnv(env, time.monotonic(), configs[name])
        return built

    def expire(self) -> None:
        now, idle_s = time.monotonic(), self.config.idle_s
        if now - self._swept <= idle_s / SWEEPS_PER_IDLE:
            return
        self._swept = now
        for slot in self.slots.copy().values():
            if now - slot.used > idle_s and not slot.asleep and slot.lock.acquire(blocking=False):
                slot.asleep = True
                threading.Thread(target=_catching, args=[slot.env.close], daemon=True).start()
                slot.lock.release()

    def reset(self, seeds: Mapping[str, Any]) -> dict[str, Any]:
        return self._each_slot(seeds, _reset, replay=False)

    def step(self, replies: Mapping[str, Any], key: str | None) -> dict[str, Any]:
        """Returns each result already encoded as JSON, because encoding it twice would add a tenth to the work."""
        return self._each_slot(replies, lambda slot, reply: _step_once(slot, reply, key))

    def reward(self, ids: Mapping[str, None]) -> dict[str, Any]:
        return self._each_slot(ids, lambda slot, _: _finite(slot.env.final_reward()))

    def system_prompt(self, ids: Mapping[str, None]) -> dict[str, Any]:
        return self._each_slot(ids, lambda slot, _: str(slot.env.system_prompt))

    def close(self, ids: Mapping[str, None]) -> dict[str, Any]:
        """Closing an environment that is already closed is not an error."""
        return dict.fromkeys(ids) | self._each(self._take_out(ids), lambda _, slot: _close(slot))

    def close_all(self) -> None:
        self.close(dict.fromkeys(self.slots))

    @contextmanager
    def _room_for(self, wanted: int) -> Iterator[None]:
        """No lock is held while they are built, so that a slow one delays no other request."""
        with self._admitting:
            self._make_room(self._building + wanted)
            self._building += wanted
        try:
            yield
        finally:
            with self._admitting:
                self._building -= wanted

    def _make_room(self, wanted: int) -> None:
        """Forgets those that have slept longest, if that is enough."""
        over = len(self.slots) + wanted - self.config.max_envs
        if over <= 0:
            return
        sleeping = sorted((slot.used, name) for name, slot in self.slots.copy().items() if slot.asleep)
        if over > len(sleeping):
            limit = f"There may be {self.config.max_envs} environments."
            raise EnvError("full", 429, f"{limit} Close some, or raise max_envs.")
        self._drop([name for _, name in sleeping[:over]])

    def _wake(self, slot: LiveEnv, replay: bool) -> None:
        """One that does not replay stays asleep until it is reset."""
        fresh = LiveEnv(self._build(slot.config), slot.used, slot.config)
        if replay and slot.moves:
            is_restored = kind_of(fresh.env).replays and _catching(_replay, fresh, slot.moves) == slot.seen
            if not is_restored:
                _catching(fresh.env.close)
                raise EnvError("expired", 410, "The episode was idle for over idle_s, and does not replay. Reset it.")
        slot.env, slot.asleep = fresh.env, False

    def _build(self, config: Any) -> Environment:
        try:
            if self._isolated:
                return self._isolated.build(config, self.registry.kind_of(config))
            return self.registry.build(config)
        except ClawError as error:
            raise EnvError("bad_request", 400, str(error)) from error

    def _each_slot(
        self, arguments: Mapping[str, Any], act: Callable[[LiveEnv, Any], Any], replay: bool = True
    ) -> dict[str, Any]:
        def locked(name: str, argument: Any) -> Any:
            slot = self.slots.get(name)
            if slot is None:
                message = f"There is no environment '{name}'. Create it with POST /environments."
                raise EnvError("unknown_id", 404, message)
            with slot.lock:
                slot.used = time.monotonic()
                if slot.asleep:
                    self._wake(slot, replay)
                return act(slot, argument)

        results = self._each(arguments, locked)
        # An environment that timed out is in an unknown state.
        self._drop([name for name, one in results.items() if isinstance(one, EnvError) and one.cause == "timeout"])
        return results

    def _drop(self, names: list[str]) -> None:
        for slot in self._take_out(names).values():
            threading.Thread(target=_catching, args=[_close, slot], daemon=True).start()

    def _take_out(self, names: Iterable[str]) -> dict[str, LiveEnv]:
        taken = {name: self.slots.pop(name, None) for name in names}
        return {name: slot for name, slot in taken.items() if slot}

    def _each(self, arguments: Mapping[str, Any], act: Callable[[str, Any], Any]) -> dict[str, Any]:
        deadline_s = self.config.timeout_s + (FORKING_S if self._isolated else 0)
        results = run_with_deadline(partial(_catching, act), arguments, self.config.workers, deadline_s)
        timeout = EnvError.timeout(self.config.timeout_s)
        return {name: results.get(name, timeout) for name in arguments}


def _catching(act: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return act(*arguments)
    except EnvError as error:
        return error
    except (Exception, SystemExit) as error:
        log.exception("An environment raised")
        return EnvError.of(error)


def _reset(slot: LiveEnv, seed: Any) -> list[Any]:
    if seed is not None and type(seed) not in (int, dict):
        raise EnvError("bad_request", 400, "A seed must be an integer or null, or an object that is the task.")
    if isinstance(seed, dict) and kind_of(slot.env).start is Environment.start:
        raise EnvError("bad_request", 400, "This environment takes seeds. Give integers, or add a start(task) method.")
    slot.playing = False
    if seed is None:
        seed = random.randrange(SEED_LIMIT)
    observation = wire.pack_observation(slot.env.start(seed) if isinstance(seed, dict) else slot.env.reset(seed))
    if issubclass(kind_of(slot.env), FileEnvironment):  # whose reference answers the whole task, and not one turn
        observation.setdefault("reference", slot.env.reference_reply())
    slot.seen = _as_json(observation)
    slot.playing, slot.last_step, slot.moves = True, (None, None), [seed]
    return [from_json(slot.seen), {}]


def _replay(slot: LiveEnv, moves: list[Any]) -> bytes:
    _reset(slot, moves[0])
    for reply in moves[1:]:
        _step(slot, reply)
    return slot.seen


def _step_once(slot: LiveEnv, reply: Any, key: str | None) -> Any:
    if key is None or key != slot.last_step[0]:
        slot.last_step = key, _catching(_step, slot, reply)
    return slot.last_step[1]


def _step(slot: LiveEnv, reply: Any) -> bytes:
    if not isinstance(reply, str):
        raise EnvError("bad_request", 400, "An action must be a string: the model's whole reply.")
    if not slot.playing:
        raise EnvError("not_playing", 409, "No episode is under way here. Reset the environment first.")
    slot.playing = False  # it stays False if the step raises
    step = slot.env.step(reply)
    if not isinstance(step, Transition):
        raise TypeError(f"step must return a claw.envs.Transition, not a {type(step).__name__}.")
    _finite(step.reward)
    slot.seen = _as_json(wire.pack_step(step, reply))
    slot.playing = not step.done
    slot.moves.append(reply)
    return slot.seen


def _close(slot: LiveEnv) -> None:
    with slot.lock:
        if not slot.asleep:
            slot.env.close()


def _finite(reward: Any) -> float:
    if not math.isfinite(reward):
        raise EnvError("bad_reward", 500, f"The environment gave the reward {reward}.")
    return float(reward)


def _as_json(result: Any) -> bytes:
    """Encodes one result on its own, so that a value that is not JSON fails only its own environment."""
    return to_json(result, inf_nan_mode="null", fallback=_as_list)


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"A {type(value).__name__} cannot be sent as JSON.")
    return value.tolist()

"""Plays episodes in batches. The episodes of a batch move together, and wait for the slowest at each turn.

In lockstep a batch has `env.parallel` episodes, so the engine's batches form in a fixed order. Otherwise each episode
is a batch of one with its own thread, and the engine batches whatever is waiting.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from claw.config.schema import EnvConfig
from claw.envs import Observation
from claw.envs.client import RemoteEnvs
from claw.errors import ClawError
from claw.policy.policy import Call
from claw.records import Ending, Failure, Turn
from claw.sources.play.rollout import Rollout

RolloutBatch = dict[int, Rollout]  # by the environment's slot on its server


@dataclass
class RolloutRunner:
    config: EnvConfig
    envs: RemoteEnvs
    reply: Callable[[Sequence[Call]], list[Turn | Failure]]
    held_out: Callable[[Observation], bool] = lambda _: False
    _cancelled: threading.Event = field(default_factory=threading.Event)

    def play(self, rollouts: Sequence[Rollout]) -> None:
        size = self.config.parallel
        if self.config.lockstep:
            for first in range(0, len(rollouts), size):
                self._play(rollouts[first : first + size])
            return
        with ThreadPoolExecutor(size) as threads:
            try:
                list(threads.map(lambda rollout: self._play([rollout]), rollouts))
            except BaseException:
                self._cancelled.set()
                raise

    def _play(self, rollouts: Sequence[Rollout]) -> None:
        started = time.monotonic()
        for rollout in rollouts:
            rollout.deadline = self.config.max_seconds and started + self.config.max_seconds
        with self.envs.slots(len(rollouts)) as slots:
            batch = dict(zip(slots, rollouts, strict=True))
            self._begin(batch)
            for _ in range(self.config.max_turns):
                playing = {slot: one for slot, one in batch.items() if one.episode.ending is None and one.in_time()}
                if not playing or self._cancelled.is_set():
                    break
                self._take_turn(playing)
            self._finish(batch)
        for rollout in rollouts:
            rollout.seconds["total"] = time.monotonic() - started

    def _begin(self, batch: RolloutBatch) -> None:
        with _timed(batch.values(), "env"):
            results = self.envs.reset({slot: rollout.task for slot, rollout in batch.items()})
            starts = {slot: start for slot, start in results.items() if batch[slot].accept(start)}
            prompts = self.envs.system_prompts(starts)
        for slot, prompt in prompts.items():
            rollout = batch[slot]
            if rollout.expected and starts[slot].content != rollout.expected.content:
                raise ClawError(
                    "The environment gave two different tasks for one seed, so none can be held out. "
                    "In reset, draw only from a generator of its own, such as random.Random(seed)."
                )
            rollout.episode.row = starts[slot].row
            if rollout.accept(prompt):
                with rollout.catching_agent_errors():
                    rollout.agent.begin(prompt, starts[slot])

    def _take_turn(self, batch: RolloutBatch) -> None:
        calls, actions = {}, {}
        for slot, rollout in batch.items():
            with rollout.catching_agent_errors():
                calls[slot] = rollout.call(self.config)
        with _timed(batch.values(), "model"):
            turns = self.reply(list(calls.values()))
        for slot, turn in zip(calls, turns, strict=True):
            if (rollout := batch[slot]).accept(turn):
                rollout.episode.turns.append(turn)
                with rollout.catching_agent_errors():
                    turn.board = rollout.agent.observations[-1].board
                    turn.skipped = "held_out" if any(map(self.held_out, rollout.agent.shown())) else None
                    if rollout.in_time():
                        actions[slot] = turn.action = rollout.agent.act(turn.reply)
        with _timed(batch.values(), "env"):
            steps = self.envs.step(actions)
        for slot, step in steps.items():
            if batch[slot].accept(step):
                batch[slot].record(step, self.config)
                batch[slot].episode.held_out |= self.held_out(step.observation)

    def _finish(self, batch: RolloutBatch) -> None:
        completed = {slot: one for slot, one in batch.items() if one.episode.turns and not one.episode.failure}
        with _timed(completed.values(), "env"):
            bonuses = self.envs.final_rewards(completed)
        for slot, bonus in bonuses.items():
            if batch[slot].accept(bonus):
                episode = batch[slot].episode
                episode.ending = episode.ending or Ending.OUT_OF_TURNS
                episode.turns[-1].reward = (episode.turns[-1].reward or 0.0) + bonus


@contextmanager
def _timed(rollouts: Iterable[Rollout], part: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    for rollout in rollouts:
        rollout.seconds[part] += time.monotonic() - started

"""Plays episodes in batches. The episodes of a batch move together, and wait for the slowest at each turn.

In lockstep a batch has `env.parallel` episodes, so the engine's batches form in a fixed order. Otherwise each episode
is a batch of one with its own thread, and the engine batches whatever is waiting. An environment that does not replay
has no order to keep, so it is never in lockstep.
"""

import threading
import time
from base64 import b64decode
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard, TypeVar

from claw.config.schema import EnvConfig
from claw.data.identity import Task
from claw.engines.policy import Call
from claw.envs import Transition
from claw.envs.base import SCREEN, UNCHECKED
from claw.envs.hosting.client import RemoteEnvs
from claw.envs.hosting.replay import DIVERGED, Move, replay
from claw.errors import ClawError
from claw.messages import Message
from claw.pictures import Picture, pictures_in
from claw.records import Ending, Episode, Failure, Feedback, Turn
from claw.rollouts.agent import Agent, messages_of
from claw.rollouts.examples import with_examples
from claw.rollouts.schedule import CacheSize, count_fitting
from claw.seeds import derive_seed
from claw.sources.tasks import Tasks

Result = TypeVar("Result")


@dataclass
class Rollout:
    """An episode with its agent, its clock and its budgets."""

    episode: Episode
    task: int | dict[str, Any]  # what the environment starts from
    seed: int  # for sampling
    agent: Agent
    expected: Task | None = None  # as it was when it was put into its split
    seconds: dict[str, float] = field(default_factory=lambda: {"model": 0.0, "env": 0.0, "total": 0.0})
    deadline: float | None = None
    replayed: Sequence[Turn] = ()  # its first turns, which are not sampled again
    pause_at: int | None = None  # after this many turns
    temperature: float | None = None  # in place of the sampling's own
    examples: Sequence[Message] = ()  # shown before its own messages
    version: int | None = None  # of the weights, in place of the served one

    def fail(self, failure: Failure) -> None:
        """An episode that breaks off is no success, whatever its last step said."""
        self.episode.success = False
        self.episode.fail(failure)

    def accept(self, result: Result | Failure) -> TypeGuard[Result]:
        """Returns whether it is a result. A failure ends the episode."""
        if isinstance(result, Failure):
            self.fail(result)
        return not isinstance(result, Failure)

    @contextmanager
    def catching_agent_errors(self) -> Iterator[None]:
        """An error in the user's agent fails only this episode."""
        try:
            yield
        except Exception as error:
            self.fail(Failure("agent_error", f"The agent raised {type(error).__name__}: {error}"))

    def call(self, budgets: EnvConfig) -> Call:
        turns, now = self.episode.turns, self.agent.observations[-1]
        messages = messages_of(self.agent)
        if now.images and not pictures_in(messages):
            raise ClawError("The observation has a picture, and no message shows it. Begin from observation.messages.")
        return Call(
            with_examples(messages, self.examples),
            derive_seed(self.seed, len(turns)),
            now.prefill,
            now.choices,
            previous=turns[-1] if turns else None,
            tools=next((seen.tools for seen in reversed(self.agent.observations) if seen.tools), ()),
            max_prompt_tokens=budgets.max_prompt_tokens,
            max_tokens=self._tokens_left(budgets),
            deadline=self.deadline,
            temperature=self.temperature,
            version=self.version,
        )

    def record(self, step: Transition, budgets: EnvConfig) -> None:
        turn, seen = self.episode.turns[-1], step.observation
        turn.next_state, turn.next_pictures = seen.messages[-1]["content"], seen.messages[-1].get("pictures", ())
        turn.next_board, turn.reward = seen.board, step.reward
        turn.feedback = _feedback(step.info)
        turn.next_role = "tool" if seen.role == "tool" else "environment"
        number = len(self.episode.turns)
        self.episode.paused = number == self.pause_at and number < budgets.max_turns
        self.episode.success = step.success
        left = self._tokens_left(budgets)
        if step.done or (left is not None and left <= 0):
            self.episode.ending = Ending.DONE if step.done else Ending.OUT_OF_TOKENS
            self.episode.paused = False
        with self.catching_agent_errors():
            self.agent.observe(turn.reply, step)

    def in_time(self) -> bool:
        late = self.deadline is not None and time.monotonic() > self.deadline
        return not late or self.accept(Failure("timeout", "The episode took longer than env.max_seconds."))

    def _tokens_left(self, budgets: EnvConfig) -> int | None:
        written = sum(len(turn.completion.ids) for turn in self.episode.turns)
        return None if budgets.max_response_tokens is None else budgets.max_response_tokens - written


def _feedback(info: dict[str, Any]) -> Feedback:
    metrics = info.get("metrics", {}).get("turn_metrics", {})
    parts = {name: one for name, one in metrics.items() if name.endswith("_reward") and isinstance(one, int | float)}
    feedback = Feedback(info.get("verdict"), info.get("hint"), parts, not info.get(UNCHECKED), info)
    if SCREEN in info:
        screen = info.pop(SCREEN)
        feedback.screenshot, feedback.click = Picture(b64decode(screen["picture"])), screen["click"]
    return feedback


RolloutBatch = dict[int, Rollout]  # by the environment's slot on its server


@dataclass
class RolloutRunner:
    config: EnvConfig
    envs: RemoteEnvs
    reply: Callable[[Sequence[Call]], list[Turn | Failure]]
    tasks: Tasks | None = None  # where some are held out
    cache: CacheSize | None = None  # the engine's
    _cancelled: threading.Event = field(default_factory=threading.Event)

    def play(self, rollouts: Sequence[Rollout]) -> None:
        size = self.config.parallel
        if self.config.lockstep and self.envs.replays:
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
            self._catch_up(batch)
            while not self._cancelled.is_set():
                unfinished = self._unfinished(batch)
                if not unfinished:
                    break
                count = count_fitting([batch[slot].episode for slot in unfinished], self.config, self.cache)
                with _clocks_stopped(batch[slot] for slot in unfinished[count:]):
                    self._take_turn({slot: batch[slot] for slot in unfinished[:count]})
            self._finish(batch)
        for rollout in rollouts:
            rollout.seconds["total"] = time.monotonic() - started

    def _unfinished(self, batch: RolloutBatch) -> list[int]:
        limit = self.config.max_turns
        episodes = {slot: rollout.episode for slot, rollout in batch.items()}
        going_on = (slot for slot, one in episodes.items() if not (one.ending or one.paused) and len(one.turns) < limit)
        return [slot for slot in going_on if batch[slot].in_time()]

    def _begin(self, batch: RolloutBatch) -> None:
        with _timed(batch.values(), "env"):
            results = self.envs.reset({slot: rollout.task for slot, rollout in batch.items()})
            starts = {slot: start for slot, start in results.items() if batch[slot].accept(start)}
            prompts = self.envs.system_prompts(starts)
        for slot, prompt in prompts.items():
            rollout = batch[slot]
            if rollout.expected and starts[slot].content != rollout.expected.content:
                problem = "The environment gave two different tasks for one seed, so none can be held out."
                remedy = "In reset, draw only from random.Random(seed), and give the key that task_keys has, if any."
                raise ClawError(f"{problem} {remedy}")
            rollout.episode.row = starts[slot].row
            rollout.episode.reference, rollout.episode.label = starts[slot].reference, starts[slot].label
            if rollout.accept(prompt):
                with rollout.catching_agent_errors():
                    rollout.agent.begin(prompt, starts[slot])

    def _catch_up(self, batch: RolloutBatch) -> None:
        """Replays the turns from which a search goes on."""
        begun = {slot: rollout for slot, rollout in batch.items() if not rollout.episode.failure}
        moves = {slot: list(map(Move.of_turn, rollout.replayed)) for slot, rollout in begun.items()}
        with _timed(begun.values(), "env"):
            replayed = replay(self.envs.step, moves)
        for slot, steps in replayed.items():
            rollout = batch[slot]
            if steps is DIVERGED:
                remedy = "A search replays them, so it may draw only from random.Random(seed)."
                raise ClawError(f"{DIVERGED.detail} {remedy}")
            if not rollout.accept(steps):
                continue
            for turn, step in zip(rollout.replayed, steps, strict=True):
                rollout.episode.turns.append(replace(turn))
                with rollout.catching_agent_errors():
                    rollout.agent.act(turn.reply)  # an agent may keep a history of its own
                self._record(rollout, step)

    def _take_turn(self, batch: RolloutBatch) -> None:
        calls, actions = {}, {}
        for slot, rollout in batch.items():
            with rollout.catching_agent_errors():
                calls[slot] = rollout.call(self.config)
        with _timed(batch.values(), "model"):
            turns = dict(zip(calls, self.reply(list(calls.values())), strict=True))
        for slot, turn in turns.items():
            rollout = batch[slot]
            if rollout.accept(turn):
                rollout.episode.turns.append(turn)
                with rollout.catching_agent_errors():
                    turn.board = rollout.agent.observations[-1].board
                    turn.shows = self._shown_tasks(rollout)
                    if rollout.in_time():
                        actions[slot] = turn.action = rollout.agent.act(turn.reply)
        with _timed(batch.values(), "env"):
            steps = self.envs.step(actions)
        for slot, step in steps.items():
            if batch[slot].accept(step):
                self._record(batch[slot], step)

    def _record(self, rollout: Rollout, step: Transition) -> None:
        rollout.record(step, self.config)
        if self.tasks and self.tasks.holds_out(self.tasks.names_of(step.observation)):
            rollout.episode.held_out = True

    def _shown_tasks(self, rollout: Rollout) -> list[str]:
        if not (self.tasks and rollout.expected):
            return []
        reached = (name for seen in rollout.agent.shown() for name in self.tasks.names_of(seen))
        return list(dict.fromkeys([*rollout.expected.names, *reached]))

    def _finish(self, batch: RolloutBatch) -> None:
        played = {slot: one for slot, one in batch.items() if one.episode.turns and not one.episode.failure}
        completed = {slot: one for slot, one in played.items() if not one.episode.paused}
        with _timed(completed.values(), "env"):
            bonuses = self.envs.final_rewards(completed)
        for slot, bonus in bonuses.items():
            if batch[slot].accept(bonus):
                episode = batch[slot].episode
                episode.ending = episode.ending or Ending.OUT_OF_TURNS
                episode.turns[-1].reward = (episode.turns[-1].reward or 0.0) + bonus


@contextmanager
def _clocks_stopped(rollouts: Iterable[Rollout]) -> Iterator[None]:
    """An episode that is held back keeps the time that it has left."""
    started = time.monotonic()
    yield
    for rollout in rollouts:
        rollout.deadline = rollout.deadline and rollout.deadline + time.monotonic() - started


@contextmanager
def _timed(rollouts: Iterable[Rollout], part: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    for rollout in rollouts:
        rollout.seconds[part] += time.monotonic() - started

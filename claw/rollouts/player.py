"""Plays games, a table at a time. All games at a table move together, and wait for the slowest at each turn.

In lockstep there is one table with `env.parallel` seats, so batches form in a fixed order. Otherwise there are that
many tables with one seat and a thread each, and the engine batches whatever is waiting.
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
from claw.rollouts.game import Game

Table = dict[int, Game]  # by seat


@dataclass
class Player:
    config: EnvConfig
    envs: RemoteEnvs
    reply: Callable[[Sequence[Call]], list[Turn | Failure]]
    held_out: Callable[[Observation], bool] = lambda _: False
    _given_up: threading.Event = field(default_factory=threading.Event)

    def play(self, games: Sequence[Game]) -> None:
        seats = self.config.parallel
        if self.config.lockstep:
            for first in range(0, len(games), seats):
                self._play(games[first : first + seats])
            return
        with ThreadPoolExecutor(seats) as threads:
            try:
                list(threads.map(lambda game: self._play([game]), games))
            except BaseException:
                self._given_up.set()
                raise

    def _play(self, games: Sequence[Game]) -> None:
        started = time.monotonic()
        for game in games:
            game.deadline = self.config.max_seconds and started + self.config.max_seconds
        with self.envs.seats(len(games)) as seats:
            table = dict(zip(seats, games, strict=True))
            self._begin(table)
            for _ in range(self.config.max_turns):
                playing = {seat: game for seat, game in table.items() if game.episode.ending is None and game.in_time()}
                if not playing or self._given_up.is_set():
                    break
                self._take_turn(playing)
            self._finish(table)
        for game in games:
            game.seconds["total"] = time.monotonic() - started

    def _begin(self, table: Table) -> None:
        with _timed(table.values(), "env"):
            results = self.envs.reset({seat: game.task for seat, game in table.items()})
            starts = {seat: start for seat, start in results.items() if table[seat].survives(start)}
            prompts = self.envs.system_prompts(starts)
        for seat, prompt in prompts.items():
            game = table[seat]
            if game.expected and starts[seat].content != game.expected.content:
                raise ClawError(
                    "The environment gave two different tasks for one seed, so none can be held out. "
                    "In reset, draw only from a generator of its own, such as random.Random(seed)."
                )
            game.episode.row = starts[seat].row
            if game.survives(prompt):
                with game.trusting_the_agent():
                    game.agent.begin(prompt, starts[seat])

    def _take_turn(self, table: Table) -> None:
        calls, actions = {}, {}
        for seat, game in table.items():
            with game.trusting_the_agent():
                calls[seat] = game.call(self.config)
        with _timed(table.values(), "model"):
            turns = self.reply(list(calls.values()))
        for seat, turn in zip(calls, turns, strict=True):
            if (game := table[seat]).survives(turn):
                game.episode.turns.append(turn)
                with game.trusting_the_agent():
                    turn.board = game.agent.observations[-1].board
                    turn.skipped = "held_out" if any(map(self.held_out, game.agent.shown())) else None
                    if game.in_time():
                        actions[seat] = game.agent.act(turn.reply)
        with _timed(table.values(), "env"):
            steps = self.envs.step(actions)
        for seat, step in steps.items():
            if table[seat].survives(step):
                table[seat].record(step, self.config)

    def _finish(self, table: Table) -> None:
        sound = {seat: game for seat, game in table.items() if game.episode.turns and not game.episode.failure}
        with _timed(sound.values(), "env"):
            bonuses = self.envs.final_rewards(sound)
        for seat, bonus in bonuses.items():
            if table[seat].survives(bonus):
                episode = table[seat].episode
                episode.ending = episode.ending or Ending.OUT_OF_TURNS
                episode.turns[-1].reward = (episode.turns[-1].reward or 0.0) + bonus


@contextmanager
def _timed(games: Iterable[Game], part: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    for game in games:
        game.seconds[part] += time.monotonic() - started

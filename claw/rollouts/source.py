"""Groups of episodes on an environment's tasks."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from claw.config.checks import locate
from claw.envs import registry
from claw.envs.client import RemoteEnvs
from claw.records import Episode, Group
from claw.rewards.env import EnvScorer
from claw.rollouts.agent import make_agent
from claw.rollouts.game import Game
from claw.rollouts.player import Player
from claw.seeds import derive_seed
from claw.sources.played import Played
from claw.sources.stage import Stage
from claw.sources.tasks import Task, Tasks
from claw.taskfiles import cache


def open_envs(stage: Stage, seeded: bool = True) -> tuple[RemoteEnvs, Sequence[int]]:
    """The environments, and the seeds of their own test set."""
    env = stage.config.env
    make_agent(env)  # a mistaken one is found before any model loads
    is_here = env.url is None or env.options.get("test_tasks") or env.options.get("test_split")
    must_pay = seeded and locate(stage.config.reward["_target_"]) is EnvScorer
    test_seeds = registry.check(env._target_, env.options, seeded, must_pay) if is_here else ()
    cache.forget()  # the server reads the tasks for itself
    return stage.stack.enter_context(closing(RemoteEnvs(env, stage.placement))), test_seeds


class Rollouts(Played):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self.envs, test_seeds = open_envs(stage)
        self.tasks = Tasks(self.envs.starts, stage.config, test_seeds)
        self._policy, self._scorer = stage.policy, stage.scorer

    def play(self, tasks: Sequence[Task], size: int, label: object, evaluated: int | None = None) -> list[Group]:
        config = self._config
        if not config.train.max_lag:
            self._policy.engine.forget()  # or a resumed run, whose cache is cold, would differ in its last bits
        games = [
            Game(Episode(seed), seed, derive_seed(config.seed, label, seat), make_agent(config.env), start)
            for seat, (seed, start) in enumerate(task for task in tasks for _ in range(size))
        ]
        sampling = (
            config.sampling if evaluated is None else replace(config.sampling, temperature=config.eval.temperature)
        )
        reply = partial(self._policy.reply, sampling=sampling, version=evaluated)
        Player(config.env, self.envs, reply, self.tasks.held_out).play(games)
        groups = [Group([game.episode for game in games[at : at + size]]) for at in range(0, len(games), size)]
        self._scorer.score(groups)
        return groups

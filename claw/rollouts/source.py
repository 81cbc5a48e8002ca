"""Groups of episodes on an environment's tasks."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from claw.config.schema import SamplingConfig
from claw.envs import registry
from claw.envs.client import RemoteEnvs
from claw.records import Episode, Group
from claw.rollouts.agent import make_agent
from claw.rollouts.game import Game
from claw.rollouts.player import Player
from claw.seeds import derive_seed
from claw.sources.source import Source
from claw.sources.stage import Stage
from claw.sources.tasks import Task, Tasks


def open_envs(stage: Stage, seeded: bool = True) -> RemoteEnvs:
    env = stage.config.env
    make_agent(env)  # a mistaken one is found before any model loads
    if env.url is None:
        registry.check(env._target_, env.options, seeded)
    return stage.stack.enter_context(closing(RemoteEnvs(env, stage.folder)))


class Rollouts(Source):
    def __init__(self, stage: Stage, tasks: type[Tasks] = Tasks) -> None:
        self._config, self.envs = stage.config, open_envs(stage)
        self.tasks = tasks(self.envs.starts, stage.config)
        self._policy, self._scorer = stage.policy, stage.scorer

    def collect(self, step: int) -> list[Group]:
        config = self._config
        return self._play(self.tasks.training(step), config.train.episodes_per_task, step, config.sampling)

    def evaluate(self, version: int) -> list[Group]:
        sampling = replace(self._config.sampling, temperature=self._config.eval.temperature)
        return self._play(self.tasks.evaluation, 1, "evaluation", sampling, version)

    def _play(
        self, tasks: Sequence[Task], size: int, label: object, sampling: SamplingConfig, version: int | None = None
    ) -> list[Group]:
        self._policy.engine.forget()  # or a resumed run, whose cache is cold, would differ in its last bits
        config = self._config
        games = [
            Game(Episode(seed), seed, derive_seed(config.seed, label, seat), make_agent(config.env), start)
            for seat, (seed, start) in enumerate(task for task in tasks for _ in range(size))
        ]
        reply = partial(self._policy.reply, sampling=sampling, version=version)
        Player(config.env, self.envs, reply, self.tasks.held_out).play(games)
        groups = [Group([game.episode for game in games[at : at + size]]) for at in range(0, len(games), size)]
        self._scorer.score(groups)
        return groups

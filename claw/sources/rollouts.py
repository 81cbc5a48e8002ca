"""The policy plays an environment. All episodes of a batch move together, so batches form in a fixed order."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeGuard, TypeVar

from claw.envs import Observation, Transition, registry
from claw.envs.client import RemoteEnvs
from claw.errors import ClawError
from claw.policy.policy import Call
from claw.records import Ending, Episode, Failure, Group, Message, Turn
from claw.seeds import derive_seed
from claw.sources.source import Source
from claw.sources.stage import Stage
from claw.sources.tasks import Task, Tasks

Result = TypeVar("Result")
Replier = Callable[[Sequence[Call]], list[Turn | Failure]]

ENDINGS = {"timeout": Ending.TIMED_OUT, "context_overflow": Ending.OUT_OF_TOKENS}


@dataclass
class Game:
    """An episode under way."""

    episode: Episode
    seed: int  # for sampling
    system_prompt: str = ""
    observations: list[Observation] = field(default_factory=list)

    def survives(self, result: Result | Failure) -> TypeGuard[Result]:
        if isinstance(result, Failure):
            self.episode.fail(result, ENDINGS.get(result.cause, Ending.FAILED))
        return not isinstance(result, Failure)

    def first_shown(self, history_turns: int | None) -> int:
        return 0 if history_turns is None else max(0, len(self.observations) - 1 - history_turns)

    def call(self, history_turns: int | None) -> Call:
        turns, now, first = self.episode.turns, self.observations[-1], self.first_shown(history_turns)
        messages: list[Message] = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        for seen, turn in zip(self.observations[first:-1], turns[first:], strict=True):
            messages += [{"role": "user", "content": seen.text}, {"role": "assistant", "content": turn.reply}]
        messages.append({"role": "user", "content": now.text})
        return Call(
            messages, derive_seed(self.seed, len(turns)), now.prefill, now.choices, turns[-1] if turns else None
        )

    def record(self, step: Transition) -> None:
        turn = self.episode.turns[-1]
        turn.next_state, turn.next_board = step.observation.text, step.observation.board
        turn.reward, turn.info = step.reward, step.info
        self.observations.append(step.observation)
        self.episode.success = step.success
        self.episode.ending = Ending.DONE if step.done else None


class Rollouts(Source):
    def __init__(self, stage: Stage, tasks: type[Tasks] = Tasks) -> None:
        self._config = config = stage.config
        if config.env.url is None:
            registry.check(config.env._target_, config.env.options)
        self._envs = stage.stack.enter_context(closing(RemoteEnvs(config.env, stage.folder)))
        self._tasks = tasks(self._envs, config)
        self._policy, self._scorer = stage.policy, stage.scorer

    def collect(self, step: int) -> list[Group]:
        config = self._config
        reply = partial(self._policy.reply, sampling=config.sampling)
        return self._play(self._tasks.training(step), config.train.episodes_per_task, step, reply)

    def evaluate(self, version: int) -> list[Group]:
        sampling = replace(self._config.sampling, temperature=self._config.eval.temperature)
        reply = partial(self._policy.reply, sampling=sampling, version=version)
        return self._play(self._tasks.evaluation, 1, "evaluation", reply)

    def _play(self, tasks: Sequence[Task], group_size: int, label: object, reply: Replier) -> list[Group]:
        self._policy.engine.forget()  # or a resumed run, whose cache is cold, would differ in its last bits
        groups = [Group([Episode(task.seed) for _ in range(group_size)]) for task in tasks]
        episodes = [episode for group in groups for episode in group.episodes]
        games = [Game(episode, derive_seed(self._config.seed, label, seat)) for seat, episode in enumerate(episodes)]
        self._begin(games, dict(tasks))
        for _ in range(self._config.env.max_turns):
            self._take_turn({seat: game for seat, game in enumerate(games) if game.episode.ending is None}, reply)
        self._finish(games)
        self._scorer.score(groups)
        return groups

    def _begin(self, games: list[Game], expected: dict[int, Observation]) -> None:
        for game, start in zip(games, self._envs.reset([game.episode.task for game in games]), strict=True):
            if game.survives(start):
                if start.content != expected[game.episode.task].content:
                    raise ClawError(
                        "The environment gave two different tasks for one seed, so none can be held out. "
                        "In reset, draw only from a generator of its own, such as random.Random(seed)."
                    )
                game.observations.append(start)
        for seat, prompt in self._envs.system_prompts(_sound(games)).items():
            if games[seat].survives(prompt):
                games[seat].system_prompt = prompt

    def _take_turn(self, games: dict[int, Game], reply: Replier) -> None:
        history = self._config.env.history_turns
        turns = reply([game.call(history) for game in games.values()])
        replies = {}
        for (seat, game), turn in zip(games.items(), turns, strict=True):
            if game.survives(turn):
                shown = game.observations[game.first_shown(history) :]
                if any(map(self._tasks.held_out, shown)):
                    turn.skipped = "held_out"
                turn.board = shown[-1].board
                game.episode.turns.append(turn)
                replies[seat] = turn.reply
        for seat, step in self._envs.step(replies).items():
            if games[seat].survives(step):
                games[seat].record(step)

    def _finish(self, games: list[Game]) -> None:
        for seat, bonus in self._envs.final_rewards(_sound(games)).items():
            if games[seat].survives(bonus):
                episode = games[seat].episode
                episode.ending = episode.ending or Ending.OUT_OF_TURNS
                episode.turns[-1].reward = (episode.turns[-1].reward or 0.0) + bonus


def _sound(games: list[Game]) -> list[int]:
    return [seat for seat, game in enumerate(games) if game.episode.failure is None]

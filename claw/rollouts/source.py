"""Groups of episodes on an environment's tasks."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Self

from claw.components import Components
from claw.config.checks import locate
from claw.config.compose import env_parts
from claw.config.schema import EnvConfig
from claw.data.identity import Listing, Task
from claw.data.taskfiles import cache
from claw.engines.engine import EXPLORER
from claw.envs import Observation
from claw.envs.hosting import registry
from claw.envs.hosting.client import RemoteEnvs
from claw.errors import ClawError
from claw.learn.search import Attempt
from claw.records import Episode, Group, Turn
from claw.rewards.env import EnvScorer
from claw.rollouts.agent import make_agent
from claw.rollouts.examples import hide_examples
from claw.rollouts.runner import Rollout, RolloutRunner
from claw.rollouts.schedule import CacheSize
from claw.seeds import derive_seed
from claw.sources.surveyed import open_tasks
from claw.sources.task_source import TaskSource
from claw.sources.tasks import Tasks

TRIED_TASKS = 8  # are started before any model loads, to see what they need of it

Start = tuple[Task, Sequence[Turn]]  # a task, and the turns that have been played on it
Try = tuple[Attempt, Sequence[Turn]]  # the same, with how it is to be sampled


def open_envs(
    components: Components, env: EnvConfig, name: str = "", seeded: bool = True
) -> tuple[RemoteEnvs, Listing]:
    """The environments, and the tasks that are known without them."""
    make_agent(env)  # a mistaken one is found before any model loads
    file, has_test_set = env.option("tasks"), env.option("test_tasks") or env.option("test_split")
    is_here = env.url is None or has_test_set or (file and Path(str(file)).expanduser().exists())
    needs_reward = seeded and locate(components.config.reward._target_) is EnvScorer
    listing = registry.check(env._target_, env.options, seeded, needs_reward) if is_here else Listing()
    cache.clear()  # the server reads the tasks for itself
    return components.stack.enter_context(closing(RemoteEnvs(env, components.placement, name))), listing


class EnvSource(TaskSource):
    tasks: Tasks

    def __init__(self, components: Components, name: str = "") -> None:
        """`name` chooses a part of a mix."""
        self.env: EnvConfig = env_parts(components.config)[name]
        super().__init__(components, self.env.parallel)
        self.envs, listing = open_envs(components, self.env, name)
        self.tasks = open_tasks(listing, self.envs.starts, components.config)

    def load(self) -> Self:
        """Loads the models. It comes apart from opening, so that every part of a mix is checked first."""
        seeds = [task.seed for task in self.tasks.evaluation[:TRIED_TASKS]]
        starts = [start for start in self.envs.starts(seeds) if isinstance(start, Observation)]
        if any(start.images for start in starts) and self.components.template.why_no_pictures:
            raise ClawError(self.components.template.why_no_pictures)
        self._policy, self._scorer = self.components.policy, self.components.scorer
        if any(start.choices for start in starts) and not self._policy.can_mask:
            raise ClawError("Tinker cannot train on a choice among replies. Turn env.choices off, or leave it out.")
        return self

    def room_for_examples(self, env: str) -> int:
        return min(self._policy.context_tokens, self.env.max_prompt_tokens or self._policy.context_tokens)

    def attempt(self, attempts: Sequence[Attempt], label: object, evaluated: int | None = None) -> list[Group]:
        with self._own_cache():
            return self._play([[(attempt, ())] * attempt.size for attempt in attempts], label, evaluated)

    def play_on(
        self, starts: Sequence[Sequence[Start]], label: object, version: int | None, temperature: float, turns: int = 0
    ) -> list[Group]:
        """A scored group for each list of starts. Each goes on for that many `turns`, or by default to its end."""
        if not self.envs.replays:
            raise ClawError(f"A search replays partial episodes, and env={self.env.name} cannot. Use best_of=N.")
        tries = [[(Attempt(task, 1, temperature), earlier) for task, earlier in some] for some in starts]
        return self._play(tries, label, version, turns)

    def _play(self, tries: Sequence[Sequence[Try]], label: object, version: int | None, turns: int = 0) -> list[Group]:
        rollouts = []
        for slot, (attempt, earlier) in enumerate(chain(*tries)):
            task = attempt.task
            rollout = Rollout(
                Episode(task.seed, env=task.env, explores=bool(attempt.examples)),
                task.seed,
                derive_seed(self.config.seed, label, slot),
                make_agent(self.env),
                expected=task,
                replayed=earlier,
                pause_at=len(earlier) + turns if turns else None,
                temperature=attempt.temperature,
                examples=attempt.examples,
                version=EXPLORER if attempt.is_faded else None,
            )
            rollouts.append(rollout)
        reply = partial(self._policy.reply, sampling=self.config.sampling, version=version)
        RolloutRunner(self.env, self.envs, reply, self.tasks, CacheSize.of(self._policy)).play(rollouts)
        for rollout in rollouts:
            hide_examples(rollout.episode, rollout.examples, self._policy.template)
        episodes = (rollout.episode for rollout in rollouts)
        groups = [Group(list(islice(episodes, len(some)))) for some in tries]
        self._scorer.score(groups)
        return groups

    @contextmanager
    def _own_cache(self) -> Iterator[None]:
        """Without a lag, a batch starts with an empty cache, as it would after a resume, and then frees its memory."""
        clear = (lambda: None) if self.config.train.max_lag else self._policy.engine.clear_cache
        clear()
        yield
        clear()

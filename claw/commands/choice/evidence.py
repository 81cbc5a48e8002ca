"""What a choice is made from: the task file's references, and a short trial of the base model on training tasks."""

import logging
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from statistics import fmean

from claw.commands.build import open_env
from claw.components import Components
from claw.config.checks import construct, locate
from claw.config.schema import Config, EnvConfig, SourceConfig, Split
from claw.data.taskfiles import cache
from claw.envs.from_file import FileEnvironment
from claw.envs.qa import QA
from claw.envs.qa.answers import Answers
from claw.envs.sql import Sql
from claw.envs.sql.queries import is_query
from claw.errors import ClawError
from claw.model.hardware import machine
from claw.records import Episode, episodes_of
from claw.results.console import LOGGER

log = logging.getLogger(__name__)

TRIAL_TASKS, SAMPLED_ROWS = 24, 2000
QUERY_SHARE = 0.95  # of a file's references, for it to count as one of queries. A few may be mistyped


@dataclass(frozen=True)
class Offer:
    """What one of claw's own environments has in its task file."""

    rows: int = 0
    replies: tuple[str, ...] = ()  # a sample of the references, if they are written as replies
    answers: Answers | None = None  # for `env=qa`
    has_fixed_labels: bool = False
    tagged_rows: int = 0  # that list several labels

    @property
    def guess(self) -> float:
        """The success of always giving the commonest answer."""
        return max(Counter(self.replies).values()) / len(self.replies)


def offer_of(settings: SourceConfig) -> Offer:
    """A file that cannot be read offers nothing. The run then reports why, as it does for any method."""
    if not (isinstance(settings, EnvConfig) and settings._target_.startswith("claw.") and settings.option("tasks")):
        return Offer()
    if not issubclass(kind := locate(settings._target_), FileEnvironment):
        return Offer()
    with suppress(ClawError), _unannounced(), closing(construct(kind, settings.options, "env")) as env:
        if env.rows:  # generated tasks have none
            return _offer_of_answers(env) if isinstance(env, QA) else _offer_of_replies(env)
    return Offer()


def _offer_of_answers(env: QA) -> Offer:
    kind = env.kind_of_answers()
    sampled = tuple(answer for _, answer in env.sample())
    if kind is Answers.labels:
        return Offer(len(env.rows), sampled, kind, env.has_fixed_labels(), env.rows_with_several_answers())
    return Offer(len(env.rows), sampled, kind, kind is Answers.closed and env.has_fixed_labels())


def _offer_of_replies(env: FileEnvironment) -> Offer:
    replies = []
    for row in env.rows:
        env.start(row.values)
        reply = env.reference_reply()
        if reply:
            replies.append(reply)
        elif not env.why_left_out(row):
            return Offer(len(env.rows))
    if not replies:
        return Offer(len(env.rows))
    sampled = random.Random(0).sample(replies, min(len(replies), SAMPLED_ROWS))
    if isinstance(env, Sql) and fmean(map(is_query, sampled)) < QUERY_SHARE:  # a query's result is no reply
        return Offer(len(env.rows))
    return Offer(len(env.rows), tuple(sampled))


def trial(config: Config) -> list[Episode]:
    """The tasks and the greedy replies are the same for every seed, so all seeds get one choice."""
    log.info("Trying the base model on a few training tasks, to choose a method.")
    tasks = min(TRIAL_TASKS, config.eval.episodes or TRIAL_TASKS)
    settings = replace(config.eval, split=Split.train, episodes=tasks, episodes_per_task=1, temperature=0.0)
    with _unannounced(), machine.torch_settings(config.hardware), ExitStack() as stack:
        components = Components(replace(config, seed=0, eval=settings), stack)
        source = open_env(components)
        components.publisher.publish(0)
        components.publisher.serve(0)
        return list(episodes_of(source.evaluate(0)))


@contextmanager
def _unannounced() -> Iterator[None]:
    """The run reads the tasks again, and says then what there is to say of them."""
    level = LOGGER.level
    LOGGER.setLevel(logging.ERROR)
    try:
        yield
    finally:
        LOGGER.setLevel(level)
        cache.clear()

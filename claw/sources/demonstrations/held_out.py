"""Recognises held-out tasks by their text, for demonstrations from a file or a run, which have no task key."""

from collections.abc import Iterator
from contextlib import closing

from claw.config.checks import construct, locate
from claw.config.compose import env_parts
from claw.config.schema import Config, EnvConfig
from claw.envs import Observation
from claw.envs.from_file import FileEnvironment
from claw.envs.taskfiles.values import normalize_text
from claw.sources.tasks import TaskSet


def held_out_texts(config: Config, tasks: TaskSet) -> set[str]:
    """All of them for a task file. For any other environment, those that the survey of its tasks met."""
    texts = {text for task in tasks.known_held_out for text in (*_texts(task.start), task.start.key)}
    for name, env in env_parts(config).items():
        for start, question in _file_tasks(env):
            texts |= {*_texts(start), question} if tasks.held_out(start, name) else set()
    return {normalize_text(text) for text in texts if text}


def _texts(start: Observation) -> tuple[str, str]:
    """With placeholders for its pictures, and with their marks."""
    return start.text, start.messages[-1]["content"]


def _file_tasks(settings: object) -> Iterator[tuple[Observation, str | None]]:
    """Each with its bare question too, which `env.prompt` may have wrapped."""
    if not (isinstance(settings, EnvConfig) and issubclass(kind := locate(settings._target_), FileEnvironment)):
        return
    with closing(construct(kind, settings.options, "env")) as env:
        for rows in (getattr(env, "rows", ()), getattr(env, "test_rows", ())):
            for row in rows:
                question = row.values.get(env.question)
                yield env.start(row.values), question if isinstance(question, str) else None

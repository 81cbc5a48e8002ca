"""Finds a mistyped task file before the libraries that training needs are imported."""

import os
from collections.abc import Iterator
from pathlib import Path

from claw.config.compose import env_parts
from claw.config.schema import Config, EnvConfig
from claw.envs.taskfiles import read_tasks
from claw.envs.taskfiles.arrow import is_on_hub
from claw.results.folder import RunFolder


def refuse_missing_files(config: Config) -> None:
    if RunFolder(Path(config.run_dir)).has_begun():  # its stored settings may name other files
        return
    for name in _named_files(config):
        is_path = ":" not in name and not is_on_hub(name)  # unlike reasoning_gym:NAME
        if is_path and not os.path.exists(os.path.expanduser(name)):
            read_tasks(name)  # raises, in the reader's own words


def _named_files(config: Config) -> Iterator[str]:
    """A user's own class may mean anything by `tasks`, and a running server has files of its own."""
    named = [config.method.demonstrations]
    for env in env_parts(config).values():
        if env._target_.startswith("claw.") and not (isinstance(env, EnvConfig) and env.url):
            named += [env.option("tasks"), env.option("test_tasks")]
    return (name for name in named if name and isinstance(name, str))

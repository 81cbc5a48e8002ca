"""Finds a mistyped task file before the libraries that training needs are imported."""

import os
from pathlib import Path

from claw.config.compose import env_parts
from claw.config.schema import Config, EnvConfig
from claw.data.taskfiles import read_tasks
from claw.data.taskfiles.formats.arrow import is_on_hub
from claw.errors import ClawError
from claw.results.folder import RunFolder


def refuse_missing_files(config: Config) -> None:
    if RunFolder(Path(config.run_dir)).has_begun():  # its stored settings may name other files
        return
    _refuse_if_missing(config.method.demonstrations)
    for part, env in env_parts(config).items():
        # A user's own class may mean anything by `tasks`, and a running server has files of its own.
        if not env._target_.startswith("claw.") or (isinstance(env, EnvConfig) and env.url):
            continue
        try:
            _refuse_if_missing(env.option("tasks"))
            _refuse_if_missing(env.option("test_tasks"))
        except ClawError as error:
            raise ClawError(f"In env.parts.{part}: {error}" if part else str(error)) from error


def _refuse_if_missing(name: object) -> None:
    if not (name and isinstance(name, str)):
        return
    is_path = ":" not in name and not is_on_hub(name)  # unlike reasoning_gym:NAME
    if is_path and not os.path.exists(os.path.expanduser(name)):
        read_tasks(name)  # raises, in the reader's own words

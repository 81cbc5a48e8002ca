"""Finds environments. A request can name only what a server was started with; it never names code to import."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from claw.config.checks import construct, locate
from claw.envs.base import Environment
from claw.errors import ClawError

BUILT_IN = {"sokoban": "claw.envs.sokoban.Sokoban"}


def find_class(target: str) -> type[Environment]:
    found = locate(target)
    if not (isinstance(found, type) and issubclass(found, Environment)):
        raise ClawError(f"'{target}' is not an environment. It must be a subclass of claw.envs.Environment.")
    return found


def check(target: str, options: Mapping[str, Any]) -> None:
    """Starts one episode, so that bad options fail before any model loads."""
    with closing(construct(find_class(target), options, "env")) as env:
        try:
            env.reset(0)
        except ValueError as error:
            raise ClawError(f"{type(env).__name__} cannot start an episode: {error}") from error

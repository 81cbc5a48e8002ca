"""Dotted paths that a release had, and where they are now. Stored configs and users' own files still name them."""

import pkgutil
from typing import Any

RENAMED = {
    "claw.chat.source.Chat": "claw.sources.chat.source.ChatSource",
    "claw.users.source.ScriptedUser": "claw.sources.chat.scripted.source.ScriptedUserSource",
    "claw.programs.source.Programs": "claw.sources.programs.source.ProgramSource",
    "claw.rollouts.agent.Agent": "claw.rollouts.Agent",
    "claw.rewards.scorer.Setting": "claw.rewards.scorer.Resources",
    "claw.rewards.scorer.sound": "claw.rewards.scorer.scorable",
}


def current_path(path: str) -> str:
    return RENAMED.get(path.replace(":", "."), path)


def renamed_attribute(module: str, name: str) -> Any:
    """The `__getattr__` of a module that users' own classes import from."""
    if (path := f"{module}.{name}") not in RENAMED:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(RENAMED[path])

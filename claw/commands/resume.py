"""Turns a command into the run that its folder already holds, if it holds one."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import cast

from omegaconf import DictConfig, OmegaConf

from claw.config.checks import flatten
from claw.config.compose import CONF, checked_plain, to_plain
from claw.config.schema import Config
from claw.config.stored import Values, given_keys, migrated, resumed
from claw.config.variables import resolved_but_variables
from claw.results.folder import FIRST_STAGE, RunFolder

log = logging.getLogger(__name__)

SHARED_WITH_FIRST_STAGE = "env", "eval", "model"


def overrides_of(hydra: DictConfig) -> list[str]:
    """As they were typed. Reading them one by one would fill in their variables."""
    return cast(list[str], OmegaConf.to_container(hydra.overrides.task))


def read_command(composed: DictConfig, hydra: DictConfig) -> tuple[Config, set[str]]:
    """Returns the config, and the keys that are not left to a default. A user's own config file gives all."""
    values = resolved_but_variables(composed)
    if any(one.provider == "main" and Path(one.path) == CONF for one in hydra.runtime.config_sources):
        return checked_plain(values), given_keys(overrides_of(hydra))
    values = migrated(values)  # it may be a run's config.yaml
    given = set(dict(flatten(values)))
    return checked_plain(values), given


def with_stored_settings(config: Config, given: Collection[str]) -> Config:
    folder, first = RunFolder(Path(config.run_dir)), RunFolder(Path(config.run_dir, FIRST_STAGE))
    asked = to_plain(config)
    if folder.has_begun():
        stored = folder.config()
    elif config.first_stage and first.has_begun():
        stored = _as_in_first_stage(asked, first.config())
    else:
        return config
    config = resumed(stored, config, given)
    defaults = dict(flatten(asked))
    if kept := [
        f"{key}={value!s:.40}" for key, value in flatten(to_plain(config)) if value != defaults.get(key, value)
    ]:
        log.info("%s keeps the settings that it began with: %s", folder.path, " ".join(kept))
    return config


def _as_in_first_stage(asked: Values, first: Values) -> Values:
    """A later stage that has not begun must still hold out the same tasks as its first, and fit its weights."""
    values = dict(asked)
    for section in SHARED_WITH_FIRST_STAGE:
        own = asked["first_stage"].get(section, {})
        if isinstance(own, dict) and "name" not in own:
            values[section] = first[section] | {key: value for key, value in asked[section].items() if key in own}
    return values

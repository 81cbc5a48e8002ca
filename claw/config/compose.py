"""Composes a checked Config with Hydra, and converts it to and from the plain values that a run folder stores."""

import os
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import cache
from typing import Any

import hydra
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue

from claw.config import CONF
from claw.config.arguments import quote_template
from claw.config.checks import Values, flatten, plain, typed
from claw.config.conflicts import runnable
from claw.config.registration import private_hydra
from claw.config.schema import DEFAULT_EVAL_EPISODES, ENGINES, Config, EngineConfig, EnvConfig, RewardConfig
from claw.config.sources import SOURCES, MixConfig
from claw.config.variables import mapped, masked, read_variables, references, replaced, resolved_but_variables, unmasked
from claw.errors import ClawError

ENV_NAMES = {path.stem for path in CONF.glob("env/*.yaml")}
PLAY_KEYS = {field.name for field in fields(EnvConfig)} - {"options"}


def compose(overrides: Sequence[str] = ()) -> Config:
    """The config for these command-line arguments."""
    with private_hydra(overrides):
        values = resolved_but_variables(hydra.compose("config", list(map(quote_template, overrides))))
    return checked_plain(values)


def compose_plain(overrides: Sequence[str] = ()) -> Values:
    """The same as plain values, of which some may still be missing."""
    with private_hydra(overrides):
        return plain(hydra.compose("config", list(overrides)), resolve=True)


def compose_section(group: str, given: str | Values) -> Values:
    """One section, such as `env`, from its name and any changes. Other sections' settings in its file are left out."""
    settings = {"name": given} if isinstance(given, str) else given
    with private_hydra():
        composed = hydra.compose("config", ["env=custom", f"{group}={settings.get('name', 'custom')}"])
        OmegaConf.set_struct(composed, False)
        composed.merge_with({group: settings})
        return resolved_but_variables(composed, group)


def derived(values: Values) -> Values:
    """The keys that the environment's file in conf/ computes from others, with what it would make of these values."""
    formulas = _formulas(values["env"].get("name"))
    if not formulas:
        return {}
    results = {}
    with private_hydra():
        for key, formula in formulas.items():
            config = OmegaConf.create(masked(values))
            OmegaConf.update(config, key, formula)
            result = OmegaConf.select(config, key, throw_on_resolution_failure=False)
            if result is not None:
                results[key] = unmasked(result)
    return results


@cache
def _formulas(env: str | None) -> Values:
    if env not in ENV_NAMES:
        return {}
    with private_hydra():
        written = plain(hydra.compose("config", [f"env={env}", "hardware=cpu", "run_dir=."]))
    return {key: value for key, value in flatten(written) if isinstance(value, str) and "${" in value}


def checked_plain(values: Values) -> Config:
    """A mix's parts get their environments' defaults here, so that the run folder stores them whole."""
    env = values["env"]
    if env["name"] == "mix" and isinstance(env.get("parts"), dict):
        env["parts"] = {name: _mix_part(name, part) for name, part in env["parts"].items()}
    return runnable(from_written(values))


def _mix_part(name: str, given: Any) -> Values:
    """A part is an environment's name, a task file, or a table of settings."""
    if not isinstance(given, dict):
        is_name = str(given).isidentifier() and not os.path.exists(str(given))
        given = {"name" if is_name else "tasks": given}
    given = {"name": "custom" if "_target_" in given else "qa"} | given
    known = sorted(ENV_NAMES - SOURCES.keys())
    if given["name"] not in known:
        remedy = f"Give a task file, or one of {', '.join(known)}."
        raise ClawError(f"env.parts.{name} cannot be '{given['name']}'. {remedy}")
    try:
        return compose_section("env", given)
    except MissingMandatoryValue as error:
        key = str(error.full_key).replace("env.", f"env.parts.{name}.", 1)
        raise ClawError(f"{key} has no default. Set it with +{key}=VALUE.") from error


def from_written(values: Values, reads: Callable[[str], bool] = lambda key: True) -> Config:
    """The inverse of `to_plain`. It fills in the variables of the keys that it `reads`, and masks the others."""

    def read(texts: Values) -> Values:
        return {key: read_variables(key, text) if reads(key) else masked(text) for key, text in texts.items()}

    texts = references(values)
    if not texts:
        return from_plain(values)
    filled = replaced(values, read(texts))
    # Only fields of text keep their ${oc.env:...}. Numbers and choices are not secret, so their values are stored.
    secrets = {key: text for key, text in masked(texts).items() if _is_valid(replaced(filled, {key: text}))}
    written = unmasked(with_values(from_plain(replaced(filled, secrets))))
    texts = references(written)  # some keys have moved, such as env.options.KEY to env.KEY
    meant = read(texts)
    return replace(from_plain(replaced(written, meant)), variables={key: (texts[key], meant[key]) for key in texts})


def _is_valid(values: Values) -> bool:
    try:
        from_plain(values)
    except ClawError:
        return False
    return True


def from_plain(values: Values) -> Config:
    env, engine = values["env"], values["engine"]
    unset = {"_target_": "", "name": ""}
    config = typed(Config, values | {"env": unset, "engine": unset, "reward": {"_target_": ""}})
    config.engine = typed(ENGINES.get(engine["name"], EngineConfig), engine, "engine")
    config.reward = RewardConfig.of(values["reward"])
    config.env = typed(SOURCES[env["name"]], env, "env") if env["name"] in SOURCES else env_config(env)
    if config.eval.episodes is None and not any(map(env.get, ("test_tasks", "test_split", "parts"))):
        config.eval.episodes = DEFAULT_EVAL_EPISODES
    return config


def env_parts(config: Config) -> dict[str, Any]:
    """The settings of a mix's parts by name. Any other `env` is one part, with an empty name."""
    if isinstance(config.env, MixConfig):
        return {name: env_config(part, f"env.parts.{name}") for name, part in config.env.parts.items()}
    return {"": config.env}


def env_config(values: Values, prefix: str = "env") -> EnvConfig:
    options = dict(values)
    env = typed(EnvConfig, {key: options.pop(key) for key in values if key in PLAY_KEYS}, prefix)
    if isinstance(options.get("options"), dict):  # these are named like keys of claw's
        options |= options.pop("options")
    env.options = options
    return env


def to_plain(config: Config) -> Values:
    """The config as it is stored and shown, with the reference in the place of each value from a variable."""

    def as_written(key: str, value: Any) -> Any:
        text, meant = vars(config)["variables"].get(key, (value, value))
        return text if value == meant else value

    return mapped(with_values(config), as_written)


def with_values(config: Config) -> Values:
    """The inverse of `from_plain`. It may hold secrets, so it is only for claw's own processes."""
    values = plain(OmegaConf.structured(config))
    values["reward"] |= values["reward"].pop("options")
    env = values["env"]
    for key, value in env.pop("options", {}).items():
        if key in PLAY_KEYS or key == "options":
            env.setdefault("options", {})[key] = value
        else:
            env[key] = value
    return values

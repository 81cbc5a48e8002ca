"""The one way to reopen a stored config: to read it, to resume it, or to use it with changes.

A stored config is plain values, with its references to variables unresolved.
"""

from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatch
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from claw.config.arguments import quote_template
from claw.config.checks import Values, dotted, flat, plain
from claw.config.compose import derived, from_written, to_plain, with_values
from claw.config.conflicts import AUTO, runnable
from claw.config.experiments import recipes
from claw.config.identity import identity, marked_keys, without
from claw.config.migrations import environments, migrated, question_alone
from claw.config.schema import SCHEDULE_PARTS, Config
from claw.config.trust import untrusted_keys
from claw.config.variables import has_reference, mapped, references
from claw.errors import ClawError

# A section in which one of these differs is another option of its group.
NAMING_KEYS = "name", "_target_", "path", "tasks"
# A resume takes these from the command alone, like every `location`. They describe the machine, or have no default.
NEVER_KEPT = "hardware.*", "engine.*", "env.host", "*url", "reward.*device", "first_stage", "first_stage.*"


def read(stored: Values) -> Values:
    """Returns it migrated, checked and with every key. It reads no variable and imports no code."""
    return to_plain(from_written(migrated(stored), reads=lambda key: False))


def reopened(stored: Values, changes: Values, trust: bool, sections: Collection[str]) -> Config:
    """For a command that uses these sections of a run. The config may be anyone's, so its variables need trust."""

    def is_used(key: str) -> bool:
        return key.partition(".")[0] in sections

    named = [f"{key}={text}" for key, text in references(stored).items() if is_used(key) and key not in flat(changes)]
    if named and not trust:
        raise ClawError(f"This run's config reads your variables: {', '.join(named)}. If you trust it, add trust=true.")
    return from_written(changed(stored, changes), reads=is_used)


def changed(stored: Values, changes: Values, fixed: Collection[str] = ()) -> Values:
    """Applies the changes. A value that conf/ derives from others follows them, unless the run or `fixed` sets it."""
    if not changes:
        return stored
    values = _updated(stored, changes)
    given = flat(changes)
    before, after = _derived(stored), _derived(values)

    def follow(key: str, value: Any) -> Any:
        is_free = key not in given and key.partition(".")[0] not in fixed
        return after.get(key, value) if is_free and key in before and before[key] == value else value

    return mapped(values, follow)


def given_keys(overrides: Iterable[str]) -> set[str]:
    """The keys that a command line sets. Choosing an option of a group gives the name of its section."""
    keys: set[str] = set()
    for override in OverridesParser.create().parse_overrides(list(map(quote_template, overrides))):
        key, value = override.package or override.key_or_group, override.value()
        if key == "recipe" and value in recipes():
            keys.update(["method"], flat(plain(OmegaConf.load(recipes()[str(value)]))))
        else:
            keys.update(flat({key: value}))
    return keys


def resumed(stored: Values, config: Config, given: Collection[str]) -> Config:
    """Returns the config with the stored value of every key that the command leaves to a default.

    What the command does give stays as it is, for `differences` to find. Code and variables come only from the command.
    """
    asked = to_plain(config)
    if _is_another_experiment(flat(stored), flat(asked), given):
        return config
    if config.method.name == AUTO:  # the run has made that choice. A config file sets the whole section
        given = [key for key in given if key != "method" and not (key.startswith("method.") and "method.name" in given)]
    values = _merged(stored, asked, {"env", "reward", *given, *untrusted_keys(stored), *references(stored)})
    if "hardware.dtype" not in given and stored["hardware"]["device"] == config.hardware.device:
        values["hardware"]["dtype"] = stored["hardware"]["dtype"]
    if config.steps is None:  # a chat goes on until it is stopped
        values["steps"] = None
    ends = values["train"]["schedule"]
    if len(ends) == SCHEDULE_PARTS and values["steps"] not in (None, stored["steps"]):
        if ends[-2] == stored["steps"]:  # `steps` ended it, with some of the budget left
            values["train"]["schedule"] = [end for end in ends if end < stored["steps"]]
        else:  # it goes on past its budget
            values["train"]["schedule"] = [*ends[:-1], max(ends[-1], values["steps"])]
    return runnable(from_written(values))


def differences(stored: Values, config: Config) -> Iterator[str]:
    """Describes each setting that makes `config` another run."""
    before, now = identity(stored, resuming=True), identity(to_plain(config), resuming=True)
    filled_in = flat(with_values(config))  # an earlier release stored a variable's value
    compared = before | now
    if AUTO in (before["engine.name"], now["engine.name"]):  # either engine may be its choice
        compared = without(compared, ["engine.*"])
    for key in compared:
        there, here = before.get(key), now.get(key)
        if there not in (here, filled_in.get(key)):
            is_secret = has_reference(here) and not has_reference(there)
            yield f"{key} ({'another value' if is_secret else there} there, {here} here)"


def _merged(stored: Values, asked: Values, given: set[str]) -> Values:
    """The command decides what it gives, the machine, a mix's parts, and new keys that a resume may change."""
    patterns = [*NEVER_KEPT, *marked_keys(asked, "location")]
    identifying = identity(asked, resuming=True)

    def merge(old: Values, new: Values, section: str) -> Values:
        if section in given and (not new or any(old.get(name) != new.get(name) for name in NAMING_KEYS)):
            return new
        values = {}
        for name in new | old:
            key = dotted(section, name)
            if isinstance(old.get(name), dict) and isinstance(new.get(name), dict):
                values[name] = merge(old[name], new[name], key)
                continue
            is_decided = _covers(key, given) or section.endswith(".parts") or any(fnmatch(key, one) for one in patterns)
            source = new if is_decided or (name not in old and not _covers(key, identifying)) else old
            if name in source:
                values[name] = source[name]
        return values

    return merge(stored, asked, "")


def _covers(key: str, others: Iterable[str]) -> bool:
    """Whether one of the others is this key, or lies within it."""
    return any(f"{other}.".startswith(f"{key}.") for other in others)


def _is_another_experiment(before: Values, now: Values, given: Collection[str]) -> bool:
    """Whether the command changes the experiment or its settings. The keys that follow from those then change too."""
    keys = [key for key in given if key.startswith("experiment.settings.")]
    if "experiment" in given:
        keys.append("experiment.name")
    return any(before.get(key) != now.get(key) for key in keys)


def _derived(values: Values) -> Values:
    """What conf/ would derive from these values, by key. A part of a mix derives only its own keys."""
    found = derived(values)
    for prefix, env in environments(values).items():
        if prefix != "env":
            own = derived(values | {"env": env})
            found |= {prefix + key.removeprefix("env"): own[key] for key in own if key.startswith("env.")}
        if question_alone(env):
            found[f"{prefix}.prompt"] = question_alone(env)
    return found


def _updated(values: Values, changes: Values) -> Values:
    updated = dict(values)
    for name, change in changes.items():
        is_table = change and isinstance(change, dict) and isinstance(values.get(name), dict)
        updated[name] = _updated(values[name], change) if is_table else change
    return updated

"""`first_stage`: an earlier run, such as SFT, whose weights a run starts from."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from claw.commands.resume import with_stored_settings
from claw.config.arguments import parse_arguments
from claw.config.checks import flat
from claw.config.compose import checked_plain, compose_section, to_plain
from claw.config.errors import explained
from claw.config.schema import Config
from claw.config.stored import changed
from claw.errors import ClawError
from claw.results.folder import FIRST_STAGE, RunFolder

CHOSEN_BY_NAME = "method", "env"
LENGTHS = "steps", "max_minutes", "train.passes"
SHARED = "model", "run_dir", "first_stage"


def first_stage(config: Config, given: Collection[str] = ()) -> Config:
    """The run's own settings, with the changes in `first_stage`. Naming a method or an env replaces its section."""
    first = unstarted_first_stage(config)
    changes = config.first_stage
    named = [group for group in CHOSEN_BY_NAME if _is_named(changes.get(group, {}))]
    inherited = {key for key in given if key.partition(".")[0] not in named} - {"train.schedule"}
    return with_stored_settings(first, inherited.union(flat(changes), named))


def unstarted_first_stage(config: Config) -> Config:
    """It takes nothing from a folder that the stage may have by now."""
    values = changed(to_plain(config), parse_arguments(config.choice.first_stage))
    changes = dict(values["first_stage"])
    own = flat(changes)
    for key in SHARED:
        if key in changes:
            raise ClawError(f"Both stages have one {key}. Leave first_stage.{key} out.")
    if all(own.get(key) is None for key in LENGTHS):  # or a larger `steps` would extend both stages
        raise ClawError("The first stage needs its own length. Add +first_stage.steps=NUMBER, or its max_minutes.")
    values |= {"steps": None, "max_minutes": None, "choice": {}}
    values["train"] |= {"passes": None, "schedule": [], "decay_share": 0.0 if "steps" in own else 1.0}
    values |= {"run_dir": str(Path(config.run_dir, FIRST_STAGE)), "first_stage": {}, "experiment": {}}
    values["wandb"]["name"] = f"{config.wandb.name or Path(config.run_dir).name} {FIRST_STAGE}"
    named = []
    try:
        with explained():
            for group in CHOSEN_BY_NAME:
                section = changes.get(group, {})
                if group == "method" and section and isinstance(section, dict) and "name" not in section:
                    raise ClawError("Name the method beside its other keys, as in +first_stage.method.name=sft.")
                if _is_named(section):
                    values[group] = compose_section(group, changes.pop(group))
                    named.append(group)
            return checked_plain(changed(values, changes, fixed=named))
    except ClawError as error:
        raise ClawError(f"In first_stage: {error}") from error


def after_first_stage(config: Config) -> Config:
    if not config.first_stage:
        return config
    checkpoints = RunFolder(Path(config.run_dir, FIRST_STAGE).absolute()).checkpoints
    return replace(config, model=replace(config.model, path=str(checkpoints.weights(max(checkpoints.steps())))))


def _is_named(section: str | dict) -> bool:
    return isinstance(section, str) or "name" in section

"""The settings for what a run keeps and shows. None of them changes what it learns."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from claw.config.fields import number


class Recording(StrEnum):
    full = "full"
    compact = "compact"


class WandbMode(StrEnum):
    auto = "auto"
    offline = "offline"
    disabled = "disabled"


@dataclass
class CheckpointConfig:
    every: int = number(10, at_least=1)  # steps between checkpoints
    keep: int = number(2, at_least=1)  # newest checkpoints that are kept, beside the best


@dataclass
class RecordConfig:
    episodes: Recording = Recording.full  # `compact` keeps each message once, in messages.db


@dataclass
class WandbConfig:
    mode: WandbMode = WandbMode.auto  # `auto` is online when you are logged in
    project: str = "claw"  # the W&B project
    entity: str | None = None  # the W&B user or team; null is your default
    group: str | None = None  # the W&B group
    name: str | None = None  # the W&B run's name; null is the run folder's name
    transcripts: bool | None = None  # send the text of evaluation episodes; null: only from the built-in games


@dataclass
class ExperimentConfig:
    name: str | None = None  # set by `experiment=NAME`
    claim: str | None = None  # what the experiment tests, shown at its start
    settings: dict[str, Any] = field(default_factory=dict)  # values for the experiment's other keys to refer to
    then: list[str] = field(default_factory=list)  # claw commands to run afterwards, with `{run_dir}` filled in


@dataclass
class ChoiceConfig:
    why: str | None = None  # why `method=auto` chose this run's method; a run fills it in
    given: list[str] = field(default_factory=list)  # the keys that claw may not choose; empty is all that are set
    first_stage: list[str] = field(default_factory=list)  # what claw chose for a first stage, each as key=value

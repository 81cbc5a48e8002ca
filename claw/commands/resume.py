"""Keeps a few of a run's settings when it resumes, since their defaults can differ by release and by machine."""

from collections.abc import Iterable
from pathlib import Path

from omegaconf import DictConfig

from claw.config.compose import CONF
from claw.config.schema import Config, Dtype
from claw.config.sources import ProgramsConfig
from claw.results.folder import RunFolder


def has_defaults(hydra: DictConfig) -> bool:
    """A user's own config file has none."""
    return any(one.provider == "main" and Path(one.path) == CONF for one in hydra.runtime.config_sources)


def keep_stored_settings(config: Config, overrides: Iterable[str]) -> None:
    """Changes only what the command line leaves to a default."""
    folder = RunFolder(Path(config.run_dir))
    if not folder.checkpoints.steps():
        return
    stored, given = folder.config(), {override.partition("=")[0].lstrip("+") for override in overrides}
    if "steps" not in given and config.steps is not None:
        config.steps = max(config.steps, stored["steps"] or 0)
    if "train.decay_steps" not in given and config.train.decay_steps is None:
        config.train.decay_steps = stored["train"]["decay_steps"]
    if "method.hinted_only" not in given:
        config.method.hinted_only = stored["method"]["hinted_only"]
    if "hardware.dtype" not in given and stored["hardware"]["device"] == config.hardware.device:
        config.hardware.dtype = Dtype(stored["hardware"]["dtype"])
    if "sampling.max_tokens" not in given and isinstance(config.env, ProgramsConfig):
        config.sampling.max_tokens = stored["sampling"]["max_tokens"]

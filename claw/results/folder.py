"""The run folder: the record of a run, and the judge of whether a command continues it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import yaml

from claw.config.checks import flatten
from claw.config.compose import SOURCES, from_plain, to_plain
from claw.errors import ClawError
from claw.results.checkpoints import Checkpoints
from claw.results.files import read_rows, write_text

FORMAT_VERSION = 1
# What a run would replace.
WRITTEN = (
    "config.yaml",
    "metrics.jsonl",
    "episodes.jsonl",
    "summary.json",
    "report.*",
    "curves.csv",
    "adapter",
    "model",
    "published",
)

# These say where a run goes, and how long and how fast. Any other key makes it a different run.
NAMING_KEYS = ("run_dir", "experiment.*", "wandb.*", "env.url", "env.port", "engine.url", "engine.port")
FREE_KEYS = (
    *NAMING_KEYS,
    *("steps", "eval.every", "checkpoint.*", "hardware.threads", "hardware.micro_batch_tokens"),
    *("env.timeout_s", "env.retries", "env.parallel", "engine.*timeout_s", "engine.executable", "engine.extra_args"),
    *("engine.max_parallel_replies", "engine.cache_tokens", "engine.gpu_memory_share"),
    *("hardware.name", "hardware.device", "hardware.memory_gb", "hardware.learners", "hardware.cluster"),
    *("engine.replicas", "engine.tensor_parallel", "env.servers"),
    *(f"reward.*{key}" for key in ("url", "timeout_s", "retries", "parallel", "device", "batch_size", "in_process")),
)
# In an environment, these would be options of its own.
FREE_WHEN_SERVING = (
    "env.host",
    "env.max_*_s",
    "env.group_wait_steps",
    "env.idle_s",
    "env.limits.*",
    "env.rules.*",
    "env.gate.*",
)
# A chat is there to be kept running, not to be repeated.
FREE_IN_A_CHAT = (
    "train.lr",
    "train.max_lag",
    "train.tasks_per_step",
    "sampling.*",
    "env.candidates",
    "reward.*",
    "method.*",
)


def identity(config: dict[str, Any], more_free: tuple[str, ...] = ()) -> dict[str, Any]:
    """The settings that make a run the run that it is, by dotted key."""
    return without(config, FREE_KEYS + FREE_WHEN_SERVING * (config["env"]["name"] in SOURCES) + more_free)


def without(config: dict[str, Any], patterns: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in flatten(config) if not any(fnmatch(key, pattern) for pattern in patterns)}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.yaml"
        self.metrics_file = path / "metrics.jsonl"
        self.episodes_file = path / "episodes.jsonl"
        self.summary_file = path / "summary.json"
        self.adapter = path / "adapter"
        self.checkpoints = Checkpoints(path)

    def config(self) -> dict[str, Any]:
        """Keys that are newer than the run have their defaults."""
        try:
            return to_plain(from_plain(yaml.safe_load(self.config_file.read_text(encoding="utf-8"))))
        except (OSError, yaml.YAMLError, TypeError, ValueError, KeyError) as error:
            raise ClawError(f"{self.path} has no readable config.yaml. Give the folder of a claw run.") from error

    def summary(self) -> dict[str, Any]:
        try:
            summary = dict(json.loads(self.summary_file.read_text(encoding="utf-8")))
        except (OSError, ValueError, TypeError):
            return {}
        if not isinstance(summary.get("format_version"), int):  # it is somebody else's file
            return {}
        if summary["format_version"] > FORMAT_VERSION:
            raise ClawError(f"{self.path} has format {summary['format_version']}, from a newer claw. Upgrade claw.")
        return summary

    def metrics(self) -> list[dict[str, Any]]:
        return list(read_rows(self.metrics_file))

    def episodes(self) -> Iterator[dict[str, Any]]:
        return read_rows(self.episodes_file)

    def write_config(self, config: dict[str, Any]) -> None:
        write_text(self.config_file, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_text(self.summary_file, json.dumps({"format_version": FORMAT_VERSION} | summary, indent=2) + "\n")

    def mark_failed(self, config: dict[str, Any], error: str) -> None:
        """For a run that died without saying so."""
        if (summary := self.summary()).get("status") != "interrupted":
            self.write_summary(summary | {"status": "failed", "error": error})
        if not self.metrics_file.exists():
            self.write_config(config)

    @contextmanager
    def claim(self, config: dict[str, Any]) -> Iterator[None]:
        """Holds the folder for a run with this config."""
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout as error:
            raise ClawError(f"Another run is using {self.path}. Stop it, or choose another run_dir.") from error
        except OSError as error:
            raise ClawError(f"Cannot write to {self.path}: {error.strerror}. Choose another run_dir.") from error
        try:
            self._refuse_another_run(config)
            yield
        finally:
            lock.release()

    def refuse_other_tasks(self, split: str | None) -> None:
        if self.checkpoints.steps() and self.summary().get("split", split) != split:
            raise ClawError(
                f"The tasks have changed since {self.path} began, so some that are now held out may have been trained "
                "on. Put the task file or the environment back as it was, or start anew in another run_dir."
            )

    def _refuse_another_run(self, config: dict[str, Any]) -> None:
        if (
            not self.summary()
            and not self.checkpoints.steps()
            and (foreign := [path for name in WRITTEN for path in self.path.glob(name)])
        ):
            raise ClawError(f"{foreign[0]} does not belong to a claw run. Choose an empty run_dir.")
        if not self.metrics_file.exists() and not self.checkpoints.steps():
            return  # nothing was measured, so nothing can be lost
        free = FREE_IN_A_CHAT * (config["env"]["name"] == "chat")
        before, now = identity(self.config(), free), identity(config, free)
        if self.summary().get("versions", {}).get("claw-rl") != metadata.version("claw-rl"):
            now = {key: value for key, value in now.items() if key in before}  # the rest are newer than the run
        changed = [
            f"{key} ({before.get(key)} there, {now.get(key)} here)"
            for key in before | now
            if before.get(key) != now.get(key)
        ]
        if changed:
            raise ClawError(
                f"{self.path} holds a different run: {', '.join(changed)}. "
                "Give the same settings to resume it, or another run_dir to start afresh."
            )
        if config["steps"] is not None and (reached := max(self.checkpoints.steps(), default=0)) > config["steps"]:
            raise ClawError(
                f"{self.path} has reached step {reached}. Give steps={reached} or more, or another run_dir."
            )

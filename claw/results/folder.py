"""The run folder: the files that record a run, and the check that a command continues that same run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import yaml

from claw.config.compose import from_plain, to_plain
from claw.config.identity import identity
from claw.config.schema import Config
from claw.errors import ClawError
from claw.results.checkpoints import Checkpoints, scores_of
from claw.results.episodes import EpisodeLog
from claw.results.files import read_rows, write_text
from claw.results.picture_folder import PictureFolder

FORMAT_VERSION = 3  # of a folder with messages.db. Any other is still of format 1, which older releases open
FIRST_STAGE = "first_stage"  # a run folder of its own, inside the run that starts from it
# The files that a run would overwrite.
WRITTEN = (
    *("config.yaml", "metrics.jsonl", "episodes.jsonl", "messages.db", "summary.json", "report.*", "curves.csv"),
    *("adapter", "model", "tinker", "tokens.json", "published"),
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.yaml"
        self.metrics_file = path / "metrics.jsonl"
        self.episode_log = EpisodeLog(path)
        self.episodes_file = self.episode_log.file
        self.summary_file = path / "summary.json"
        self.adapter = path / "adapter"
        self.checkpoints, self.pictures = Checkpoints(path), PictureFolder(path)

    def config(self) -> dict[str, Any]:
        """Keys that are newer than the run have their defaults."""
        try:
            stored = yaml.safe_load(self.config_file.read_text(encoding="utf-8"))
            if stored["method"].get("teacher_path"):  # before this key, another model taught only with a hint
                stored["method"].setdefault("hinted_only", True)
            return to_plain(from_plain(stored))
        except (OSError, yaml.YAMLError, TypeError, ValueError, KeyError, AttributeError) as error:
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

    def revisions(self) -> dict[str, str]:
        """The commit of each model from the hub that the checkpoints were trained with."""
        return self.summary().get("revisions", {}) if self.checkpoints.steps() else {}

    def metrics(self) -> list[dict[str, Any]]:
        return list(read_rows(self.metrics_file))

    def episodes(self) -> Iterator[dict[str, Any]]:
        return self.episode_log.read()

    def find_checkpoint(self, checkpoint: str) -> int:
        """The step of `final`, `best` or a number."""
        steps = self.checkpoints.steps()
        scores = scores_of(self.metrics())
        named = {"final": max(steps)} if steps else {}
        if scores and (best := self.checkpoints.best(scores)) is not None:  # a chat is never evaluated
            named["best"] = best
        step = (named | {str(step): step for step in steps}).get(checkpoint)
        if step is None:
            offered = ", ".join(map(str, [*named, *steps])) or "none"
            raise ClawError(f"{self.path} has no checkpoint '{checkpoint}'. It has: {offered}.")
        if not self.checkpoints.is_intact(step):
            raise ClawError(f"{self.checkpoints.path(step)} is damaged. Choose another with checkpoint=STEP.")
        return step

    def write_config(self, config: dict[str, Any] | None = None) -> None:
        """Writes config.yaml: by default the config given to `claim`, without what the hardware filled in."""
        write_text(self.config_file, _as_yaml(config) if config else self._claimed)

    def write_summary(self, summary: dict[str, Any]) -> None:
        version = FORMAT_VERSION if self.episode_log.database.exists() else 1
        write_text(self.summary_file, json.dumps({"format_version": version} | summary, indent=2) + "\n")

    def mark_failed(self, config: dict[str, Any], error: str) -> None:
        """Records the failure of a run that died before it could write its own summary."""
        if (summary := self.summary()).get("status") != "interrupted":
            self.write_summary(summary | {"status": "failed", "error": error})
        if not self.metrics_file.exists():
            self.write_config(config)

    @contextmanager
    def claim(self, config: Config) -> Iterator[None]:
        """Locks the folder for a run with this config."""
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout as error:
            raise ClawError(f"Another run is using {self.path}. Stop it, or choose another run_dir.") from error
        except OSError as error:
            raise ClawError(f"Cannot write to {self.path}: {error.strerror}. Choose another run_dir.") from error
        try:
            self._refuse_another_run(to_plain(config))
            self._claimed = _as_yaml(to_plain(config))
            yield
        finally:
            lock.release()

    def is_finished(self, config: Config) -> bool:
        """Raises if the folder holds a different run."""
        with self.claim(config):
            summary = self.summary()
        return summary.get("status") == "finished" and summary["step"] == config.steps

    def refuse_other_tasks(self, split: str | None) -> None:
        if self.checkpoints.steps() and self.summary().get("split", split) != split:
            raise ClawError(
                f"The tasks have changed since {self.path} began, so some that are now held out may have been trained "
                "on. Put the task file or the environment back as it was, or start anew in another run_dir."
            )

    def _refuse_another_run(self, config: dict[str, Any]) -> None:
        is_claws = self.summary() or self.checkpoints.steps()
        if not is_claws and (foreign := [path for name in WRITTEN for path in self.path.glob(name)]):
            raise ClawError(f"{foreign[0]} does not belong to a claw run. Choose an empty run_dir.")
        if not self.metrics_file.exists() and not self.checkpoints.steps():
            return  # nothing was measured, so nothing can be lost
        before, now = identity(self.config(), resuming=True), identity(config, resuming=True)
        if self.summary().get("versions", {}).get("claw-rl") != metadata.version("claw-rl"):
            now = {key: value for key, value in now.items() if key in before}  # the rest are newer than the run
        if keys := [key for key in before | now if before.get(key) != now.get(key)]:
            changed = ", ".join(f"{key} ({before.get(key)} there, {now.get(key)} here)" for key in keys)
            remedy = "Give the same settings to resume it, or another run_dir to start afresh."
            raise ClawError(f"{self.path} holds a different run: {changed}. {remedy}")
        if config["steps"] is not None and (reached := max(self.checkpoints.steps(), default=0)) > config["steps"]:
            remedy = f"Give steps={reached} or more, or another run_dir."
            raise ClawError(f"{self.path} has reached step {reached}. {remedy}")


def _as_yaml(config: dict[str, Any]) -> str:
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)

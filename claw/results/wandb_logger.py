"""Mirrors the run folder to W&B. It never prompts, and its failure never stops training."""

import logging
import netrc
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from claw.config.schema import WandbConfig
from claw.errors import first_line
from claw.results.files import write_text

log = logging.getLogger(__name__)

INIT_TIMEOUT_S = 20
TABLE_ROWS = 64
COLUMNS = ["step", "kind", "task", "ending", "success", "outcome"]


class WandbLogger:
    def __init__(self, folder: Path, settings: WandbConfig, config: dict[str, Any], job_type: str) -> None:
        self._folder, self._settings, self._run = folder / "wandb", settings, None
        if settings.mode == "disabled" or os.environ.get("WANDB_MODE") == "disabled":
            return
        with self._guarded():
            self._folder.mkdir(exist_ok=True)
            self._id, self._sent = uuid.uuid4().hex[:12], -1
            with suppress(OSError, ValueError):  # a resumed run continues its W&B run
                run_id, sent = (self._folder / "claw-position").read_text().split()
                self._id, self._sent = run_id, int(sent)
            if settings.mode == "auto" and os.environ.get("WANDB_MODE") != "offline" and logged_in():
                with self._guarded("W&B cannot be reached, so it logs offline"):
                    self._run = self._start("online", config, job_type)
                    log.info("W&B: %s", self._run.url)
            if self._run is None:
                self._run = self._start("offline", config, job_type)
                log.info("W&B is offline. To upload: wandb login && wandb sync %s/offline-run-*", self._folder)

    def log(self, row: dict[str, Any], episodes: list[dict[str, Any]], with_table: bool) -> None:
        """A resume repeats the steps since its checkpoint, which W&B already has."""
        if self._run is None or row["step"] <= self._sent:
            return
        with self._guarded():
            tables = {"episodes": _table(episodes)} if with_table and episodes and self._settings.transcripts else {}
            self._run.log(row | tables, step=row["step"], commit=True)
            self._sent = row["step"]
            write_text(self._folder / "claw-position", f"{self._id} {self._sent}")

    def log_comparison(self, tables: dict[str, tuple[list[str], list[list[Any]]]], figure: Path) -> None:
        if self._run is not None:
            with self._guarded():
                import wandb

                logged = {name: wandb.Table(*table) for name, table in tables.items()}
                self._run.log(logged | {"Curves": wandb.Image(figure)})

    def close(self, summary: dict[str, Any]) -> None:
        if (run := self._run) is not None:
            with self._guarded():
                run.summary.update({key: summary[key] for key in ("status", "evaluation") if key in summary})
                run.finish(exit_code=int(summary["status"] == "failed"))

    def _start(self, mode: Any, config: dict[str, Any], job_type: str) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        wandb.teardown()  # a failed start keeps its id in use
        return wandb.init(
            mode=mode,
            id=self._id,
            resume="allow" if mode == "online" else None,
            dir=self._folder.parent,
            config=config,
            job_type=job_type,
            name=self._settings.name or self._folder.parent.name,
            **{key: getattr(self._settings, key) for key in ("project", "entity", "group")},
            settings=wandb.Settings(silent=True, console="off", init_timeout=INIT_TIMEOUT_S, disable_git=True),
        )

    @contextmanager
    def _guarded(self, consequence: str = "W&B failed, and the run goes on without it") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            log.warning("%s: %s", consequence, first_line(error))


def logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        file = os.environ.get("NETRC") or (Path.home() / "_netrc" if os.name == "nt" else None)
        return host in netrc.netrc(file).hosts
    except (OSError, netrc.NetrcParseError):
        return False


def _table(episodes: list[dict[str, Any]]) -> Any:
    import wandb

    shown = [row for kind in ("eval", "train") for row in [e for e in episodes if e["kind"] == kind][: TABLE_ROWS // 2]]
    return wandb.Table([*COLUMNS, "transcript"], [[*(row[key] for key in COLUMNS), _transcript(row)] for row in shown])


def _transcript(episode: dict[str, Any]) -> str:
    return "\n\n".join(
        f"{turn['messages'][-1]['content']}\n> {turn['reply']}\nverdict: {turn['verdict']}, hint: {turn['hint']}"
        for turn in episode["turns"]
    )

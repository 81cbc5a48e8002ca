"""Mirrors the run folder to W&B. It never prompts, and its failure never stops training."""

import hashlib
import logging
import os
import re
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from claw.config.checks import Values
from claw.config.outputs import WandbConfig
from claw.config.variables import with_texts
from claw.errors import first_line
from claw.results.files import Row, write_text
from claw.results.labels import Labels
from claw.results.table import Table

log = logging.getLogger(__name__)

INIT_TIMEOUT_S, FINISH_TIMEOUT_S = 20, 120
SESSION_VARIABLE, REPORTING_VARIABLE = "WANDB_SERVICE", "WANDB_ERROR_REPORTING"
ROWS_OF_EACH_KIND = 32
COLUMNS = ["step", "kind", "task", "ending", "success", "outcome"]
GAMES = (  # whose episodes hold nothing of the user's
    *("claw.envs.sokoban.Sokoban", "claw.envs.frozenlake.FrozenLake", "claw.envs.bandit.Bandit"),
    *("claw.compat.vagen.VagenSokoban", "claw.compat.vagen.VagenFrozenLake"),
)
FREE_TEXT = re.compile(r"\s|://|[^\x00-\x7f]")  # a prompt, a command, or a URL that may hold a password


class WandbLogger:
    def __init__(self, folder: Path, settings: WandbConfig, config: Values, job_type: str) -> None:
        self._folder, self._settings, self._run = folder / "wandb", settings, None
        self._session = ExitStack()
        self._sends_text = sends_text(settings, config)
        if settings.mode == "disabled" or os.environ.get("WANDB_MODE") == "disabled":
            return
        with self._guarded():
            self._folder.mkdir(0o700, exist_ok=True)  # it may hold a chat's transcripts
            self._id, self._sent = uuid.uuid4().hex[:12], -1
            with suppress(OSError, ValueError):  # a resumed run continues its W&B run
                run_id, sent = (self._folder / "claw-position").read_text().split()
                self._id, self._sent = run_id, int(sent)
            self._open(config if self._sends_text else with_texts(config, _without_text), job_type)

    def log(self, row: Row, episodes: list[Row], with_table: bool) -> None:
        """A resume repeats the steps since its checkpoint, which W&B already has."""
        if self._run is None or row["step"] <= self._sent:
            return
        with self._guarded():
            tables = {"episodes": _table(episodes)} if with_table and episodes and self._sends_text else {}
            tables |= self._label_tables(episodes)
            self._run.log(row | tables, step=row["step"], commit=True)
            self._sent = row["step"]
            write_text(self._folder / "claw-position", f"{self._id} {self._sent}")

    def log_comparison(self, tables: Iterable[Table], figure: Path) -> None:
        if self._run is not None:
            with self._guarded():
                import wandb

                logged = {table.title: wandb.Table(table.columns, table.rows) for table in tables if table.rows}
                self._run.log(logged | {"Curves": wandb.Image(figure)})

    def close(self, summary: Row) -> None:
        remedy = f"W&B did not get all of the run. To upload it: wandb sync {self._folder}/*run-*. The cause"
        with self._guarded(remedy), self._session:
            if self._run is not None:
                self._run.summary.update({key: summary[key] for key in ("status", "evaluation") if key in summary})
                self._run.finish(exit_code=int(summary["status"] == "failed"))

    def _label_tables(self, episodes: list[Row]) -> Row:
        """Without transcripts, a class's name is hidden as a setting's text is, and no invented label is sent."""
        import wandb

        tables = {}
        for kind in ("eval", "validation"):
            for name, table in Labels(row for row in episodes if row["kind"] == kind).tables().items():
                if self._sends_text or name != "invented":
                    rows = table.rows if self._sends_text else with_texts(table.rows, _without_text)
                    tables[f"{kind}/{name}"] = wandb.Table(table.columns, rows)
        return tables

    def _open(self, config: Values, job_type: str) -> None:
        """wandb itself says whether the user is logged in, and whether `wandb offline` or the like is in force."""
        import wandb

        own_session = SESSION_VARIABLE not in os.environ  # a calling program's is left running
        if own_session:
            for name in ("exit", "excepthook"):  # which wandb replaces for good
                self._session.callback(setattr, sys, name, getattr(sys, name))
            self._session.callback(wandb.teardown)
        if REPORTING_VARIABLE not in os.environ:
            os.environ[REPORTING_VARIABLE] = "false"
            self._session.callback(os.environ.pop, REPORTING_VARIABLE)
        users_mode = wandb.setup().settings.mode
        if users_mode == "disabled":
            return
        with self._guarded("W&B cannot be reached, so it logs offline"):
            if self._settings.mode == "auto" and users_mode in ("online", "shared") and _logged_in():
                self._run = self._start("online", config, job_type)
                log.info("W&B: %s", self._run.url)
                return
        if own_session:
            wandb.teardown()  # a failed start keeps its id in use
        self._run = self._start("offline", config, job_type)
        log.info("W&B is offline. To upload: wandb login && wandb sync %s/offline-run-*", self._folder)

    def _start(self, mode: Any, config: Values, job_type: str) -> Any:
        import wandb

        limits = {"init_timeout": INIT_TIMEOUT_S, "finish_timeout": FINISH_TIMEOUT_S, "finish_timeout_raises": True}
        private = {} if self._sends_text else {"x_disable_meta": True, "save_code": False}  # the command line, the code
        return wandb.init(
            mode=mode,
            reinit="create_new",  # beside any run of the calling program
            id=self._id,
            resume="allow" if mode == "online" else None,
            dir=self._folder.parent,
            config=config,
            job_type=job_type,
            name=self._settings.name or self._folder.parent.name,
            project=self._settings.project,
            entity=self._settings.entity,
            group=self._settings.group,
            settings=wandb.Settings(silent=True, console="off", disable_git=True, **limits, **private),
        )

    @contextmanager
    def _guarded(self, consequence: str = "W&B failed, and the run goes on without it") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            log.warning("%s: %s", consequence, first_line(error))


def sends_text(settings: WandbConfig, config: Values) -> bool:
    """Unless the user has decided, only a run of the built-in games does."""
    if settings.transcripts is not None:
        return settings.transcripts
    env = config.get("env", {})
    parts = env["parts"].values() if env.get("parts") else [env]
    return all(part.get("_target_") in GAMES for part in parts) and not config["method"]["demonstrations"]


def _without_text(text: str) -> str:
    """A checksum in place of free text, by which runs can still be told apart."""
    if FREE_TEXT.search(text):
        return f"text-{hashlib.sha256(ascii(text).encode()).hexdigest()[:8]}"
    return text


def _logged_in() -> bool:
    import wandb

    return not wandb.run.offline if wandb.run else wandb.login(prompt=False, verify=False)


def _table(episodes: list[Row]) -> Any:
    import wandb

    shown = []
    for kind in ("eval", "train"):
        shown += [row for row in episodes if row["kind"] == kind][:ROWS_OF_EACH_KIND]
    return wandb.Table([*COLUMNS, "transcript"], [[*(row[key] for key in COLUMNS), _transcript(row)] for row in shown])


def _transcript(episode: Row) -> str:
    return "\n\n".join(
        f"{turn['messages'][-1]['content']}\n> {turn['reply']}\nverdict: {turn['verdict']}, hint: {turn['hint']}"
        for turn in episode["turns"]
    )

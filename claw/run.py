"""The Hydra entry point: `python -m claw.run method=combine env=sokoban`."""

import gc
import os
import shlex
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from claw.commands.exits import INTERRUPTED, as_command, graceful_interrupts
from claw.commands.resume import keep_as_begun
from claw.commands.sweeps.job import run_job
from claw.commands.sweeps.sweep import JobError, SweepCallback
from claw.config.checks import quote_template
from claw.config.compose import CONF, checked, register
from claw.config.errors import explained
from claw.config.schema import Config
from claw.errors import ClawError, first_line
from claw.results.console import say
from claw.results.folder import RunFolder
from claw.services.service import RESUMING

MAX_RESTARTS = 2  # from one checkpoint


@contextmanager
def _importing() -> Iterator[None]:
    """Hides the libraries' million objects from the garbage collector, which would go through them again and again."""
    if "claw.commands.build" in sys.modules:  # an earlier run's objects must stay collectable
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def train(config: Config) -> None:
    # These take seconds to import, so a mistake in the config is reported first.
    started = time.monotonic()
    with _importing():
        from claw.commands.build import build
        from claw.learn.ranks.trainer import RankLostError
        from claw.results.report.write import write_report

    restarts: Counter[int | None] = Counter()  # ranks lost since each checkpoint
    while True:
        try:
            with build(config, started=started) as loop, graceful_interrupts() as stop_requested:
                loop.run(stop_requested)
            break
        except RankLostError as error:
            restarts[saved := max(RunFolder(Path(config.run_dir)).checkpoints.steps(), default=None)] += 1
            if saved is None or restarts[saved] > MAX_RESTARTS:
                raise
            say(f"Warning: {first_line(error).partition(RESUMING)[0]}\nThe run goes back to step {saved}.", "yellow")
            started = time.monotonic()
    write_report([Path(config.run_dir)])
    say(f"Report: {Path(config.run_dir, 'report.html')}")
    if stop_requested():
        sys.exit(INTERRUPTED)
    for command in config.experiment.then:
        words = [word.replace("{run_dir}", config.run_dir) for word in shlex.split(command)]
        say(f"\nclaw {shlex.join(words)}", "bold")
        if subprocess.run([sys.executable, "-m", "claw", *words]).returncode:
            raise ClawError(f"The run is finished, but `claw {shlex.join(words)}` failed.")


@hydra.main(str(CONF), "config", version_base="1.3")
def launch(composed: DictConfig) -> float | None:
    settings: Any = HydraConfig.get()
    if settings.mode is RunMode.MULTIRUN:
        return run_job(composed, settings)
    with as_command(), explained():  # here, or Hydra adds a line of its own
        config = checked(composed)
        if any(one.provider == "main" and Path(one.path) == CONF for one in settings.runtime.config_sources):
            keep_as_begun(config, settings.overrides.task)  # not for a user's own file, which has no defaults
        train(config)
    return None


def _with_full_config_path(argument: str) -> str:
    """Makes --config-path absolute, or Hydra would look for it inside the package."""
    option, _, folder = argument.partition("=")
    return f"{option}={Path(folder).resolve()}" if option == "--config-path" else argument


def main() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves its errors to claw
    register()
    SweepCallback.opened.clear()
    sys.argv[1:] = map(quote_template, map(_with_full_config_path, sys.argv[1:]))
    with as_command(), explained(sys.argv):
        with SweepCallback.resources, suppress(JobError):  # Hydra raises the first of them after the last job
            try:
                launch()
            except KeyboardInterrupt:
                for sweep, _ in SweepCallback.opened:
                    say(sweep.resume_hint())
                raise
        for sweep, experiment in SweepCallback.opened:
            from claw.commands.sweeps.conclusion import conclude

            conclude(sweep, experiment)


if __name__ == "__main__":
    from claw.run import main as imported_main  # launchers pickle the job by its module's name, which __main__ is not

    imported_main()

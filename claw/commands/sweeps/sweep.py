"""Names a sweep's jobs, and opens its folder from a Hydra callback."""

import re
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from claw.commands.exits import as_command
from claw.commands.resume import overrides_of
from claw.config.arguments import key_of
from claw.config.checks import Values, flatten
from claw.config.compose import to_plain
from claw.config.device import is_host
from claw.config.gpus import visible_gpus
from claw.config.identity import identity
from claw.config.schema import Config
from claw.config.stored import resumed
from claw.errors import ClawError
from claw.results.console import say
from claw.results.files import remove
from claw.results.folder import RunFolder
from claw.results.ownership import REPORT, SWEEP, refuse_foreign
from claw.results.sweep_folder import OUTCOMES, SweepFolder
from claw.runtime.cluster import connected
from claw.seeds import derive_seed

NAME_LIMIT = 120
SLURM_GPU_KEYS = "gpus_per_node", "gpus_per_task", "gres"
PLUGIN_DEFAULTS: dict[str, Values] = {
    # Seeded, so that the same command finds its finished trials again.
    "OptunaSweeper": {"direction": "maximize", "max_failure_rate": 1.0, "sampler.seed": 0},
    "LocalLauncher": {"timeout_min": 30 * 24 * 60},  # a job's wait for its turn counts too
    # A day is within most clusters' limits. A job that needs more is queued again, and resumes.
    "SlurmLauncher": {"timeout_min": 24 * 60, "max_num_timeout": 30},
}


class JobError(ClawError):
    """One job failed. It has been shown and recorded, and the others go on."""


class Sweep(SweepFolder):
    def begin(self, arguments: Sequence[str]) -> None:
        """Records the GPUs that the user's process sees, since a launcher may hide them from its jobs."""
        refuse_foreign(self.path, SWEEP + REPORT, "Move it away, or choose another hydra.sweep.dir.")
        self.path.mkdir(parents=True, exist_ok=True)
        self.write_record(format_version=1, arguments=arguments, gpus=visible_gpus())
        remove(self.path / OUTCOMES)
        (self.path / OUTCOMES).mkdir()

    def name_of(self, overrides: Sequence[str]) -> str:
        """Names a job after the settings that differ between jobs."""
        wanted = ",".join(one.lstrip("+") for one in self._swept(overrides)) or "job"
        name = re.sub(r"[^\w=,.+-]", "_", wanted)[:NAME_LIMIT]
        return name if name == wanted else f"{name}-{derive_seed(wanted):08x}"

    def earlier_name(self, overrides: Sequence[str], config: Config, given: Collection[str]) -> str | None:
        """Returns the folder name under which a narrower or wider sweep ran this same job, if one did."""
        swept = tuple(f"{key_of(one)}." for one in self._swept(overrides))

        def marks(settings: Values) -> Values:  # a swept key counts, even one that a resume may change
            return identity(settings) | {k: v for k, v in flatten(settings) if f"{k}.".startswith(swept)}

        own = self.name_of(overrides)
        names = {path.parent.name for path in self.path.glob("*/config.yaml")} - self.errors.keys()
        for name in sorted(names, key=lambda name: (name != own, name)):
            with suppress(ClawError):
                stored = RunFolder(self.path / name).config()
                # Stored values replace changed defaults, but only if this command sets every key that was swept.
                varied = set(re.findall(r"(?:^|,)([\w.]+)=", name))
                asked = resumed(stored, config, given) if varied <= set(map(key_of, overrides)) else config
                if marks(stored) == marks(to_plain(asked)):
                    return name
        return None

    def resume_hint(self) -> str:
        return f"The same command with hydra.sweep.dir={self.path} runs only what is unfinished."

    def _swept(self, overrides: Sequence[str]) -> list[str]:
        common = set(map(_bare, self.record["arguments"]))
        return [one for one in overrides if _bare(one) not in common]


def _bare(override: str) -> Any:
    """Hydra respells values on their way to a job: 1e-3 arrives as 0.001."""
    parsed = OverridesParser.create().parse_override(override)
    return override if parsed.is_sweep_override() else (parsed.get_key_element(), parsed.get_value_element_as_str())


class SweepCallback(Callback):
    """Hydra calls this once, in the process that the user started, before any job."""

    opened: ClassVar[list[tuple[Sweep, str | None]]] = []  # with its experiment's name
    resources: ClassVar[ExitStack] = ExitStack()  # until the last job has ended

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        from claw.results.report.live import renewed_sweep  # it imports numpy, which --help must not wait for

        sweep = Sweep(Path(config.hydra.sweep.dir))
        with as_command():  # Hydra would turn an error into a warning, and go on
            sweep.begin(overrides_of(config.hydra))
            self.resources.enter_context(renewed_sweep(sweep.path))
        self.opened.append((sweep, config.experiment.name))
        say(f"Sweep folder: {sweep.path}")
        hydra, launcher = config.hydra, config.hydra.launcher
        with read_write(hydra), open_dict(hydra):
            if launcher._target_.endswith(".RayLauncher"):  # it joins the cluster that is connected here
                self.resources.enter_context(connected(launcher.ray.init.address or "local"))
                hydra.sweep.dir = str(sweep.path.absolute())  # a job may start in another folder
                if not is_host(config.hardware.device) and config.hardware.learners == 0:
                    launcher.ray.remote.setdefault("num_gpus", 1)
            if (
                is_slurm(launcher)
                and not is_host(config.hardware.device)
                and not any(map(launcher.get, SLURM_GPU_KEYS))
            ):
                launcher.gpus_per_node = 1
            _set_defaults(hydra, "sweeper")
            _set_defaults(hydra, "launcher")


def is_slurm(launcher: DictConfig) -> bool:
    return launcher._target_.endswith(".SlurmLauncher")


def _set_defaults(hydra: DictConfig, part: str) -> None:
    """Replaces the plugin's own defaults. What the command or an experiment's file sets stays."""
    plugin, given = hydra[part], set(map(key_of, hydra.overrides.hydra))
    for key, value in PLUGIN_DEFAULTS.get(plugin._target_.rpartition(".")[2], {}).items():
        own_default = getattr(OmegaConf.get_type(plugin), key, None)
        if f"hydra.{part}.{key}" not in given and OmegaConf.select(plugin, key) == own_default:
            OmegaConf.update(plugin, key, value)

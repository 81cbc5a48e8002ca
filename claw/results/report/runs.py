"""Finds runs, and sorts them into arms: runs that differ in nothing but their seed."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from claw.config.checks import Values
from claw.config.identity import identity, marked_keys, without
from claw.results.files import Row
from claw.results.folder import EVALUATED, FIRST_STAGE, RunFolder
from claw.results.scores import milestones

# Choosing one of these sets many keys, so its name alone stands for them in an arm's label.
GROUP_NAMES = {"method.name": "method", "env.name": "env", "engine.name": "engine", "hardware.name": "hardware"}
GROUP_NAMES |= dict.fromkeys(("first_stage.method", "first_stage.method.name"), "first_stage")
TASK_KEYS = "env_class", "id", "database"

Series = list[tuple[Row, float]]  # the rows of the metrics that have a key, each with its value


@dataclass
class ReportedRun:
    """What a report reads from one run folder."""

    folder: RunFolder
    name: str
    status: str
    config: Values
    summary: Row
    metrics: list[Row]

    @property
    def step(self) -> int | None:
        """The summary is written only with a checkpoint, so it may be behind."""
        return self.metrics[-1]["step"] if self.metrics else self.summary.get("step")

    @property
    def ended_well(self) -> bool:
        """A run with no last step, such as a chat, ends by being stopped."""
        lengths = self.config["steps"], self.config["max_minutes"], self.config["train"]["passes"]
        return self.status == "finished" or (self.status == "interrupted" and all(one is None for one in lengths))

    def task(self, with_folders: bool) -> str:
        """The environment, with whatever names its tasks. Scores on two of these cannot be compared."""
        env = self.config["env"]
        scored_file = "test_tasks" if env.get("test_tasks") and self.config["eval"]["split"] == "test" else "tasks"
        paths = [Path(str(env[key])) for key in (*TASK_KEYS, scored_file) if env.get(key)]
        files = [str(path) if with_folders else path.name for path in paths]
        details = list(dict.fromkeys(files))
        if env["name"] == "custom":
            details.insert(0, env["_target_"].rpartition(".")[2])
        if env["name"] == "mix":
            details += env["parts"]
        return f"{env['name']} ({', '.join(details)})" if details else env["name"]

    @property
    def task_settings(self) -> Values:
        """Those that may change which tasks are evaluated."""
        return {key: value for key, value in identity(self.config).items() if key.startswith(("env.", "eval."))}

    @property
    def model(self) -> str:
        """Its name without its owner or its folder. An adapter keeps the name of its run."""
        path = Path(self.config["model"]["path"])
        return "/".join(path.parts[-2:]) if path.name in ("adapter", "model") else path.name

    @property
    def evaluations(self) -> list[Row]:
        return [row for row in self.metrics if "eval/episodes" in row or "eval/success" in row]

    @property
    def progress(self) -> Series:
        """Rows with their success. A chat has no evaluation, so there it is the share of replies judged good."""
        prefix = "eval" if self.evaluations else "rollout"
        series = self.series(f"{prefix}/success")
        return [] if all(row.get(f"{prefix}/unchecked") for row, _ in series) else series

    def series(self, key: str) -> Series:
        return [(row, row[key]) for row in self.metrics if key in row]

    @cached_property
    def scores(self) -> dict[str, float]:
        """`best` is that of the checkpoint which validation chose, if the evaluation tasks were scored there."""
        scores = {}
        for name, milestone in milestones(self.metrics).items():
            awaits_second_test = name == "final" and milestone["step"] == 0 and self.step
            if milestone["success"] is not None and not awaits_second_test:
                scores[name] = milestone["success"]
        return scores


@dataclass
class Arm:
    """Runs that differ in nothing but their seed."""

    label: str
    settings: Values  # those in which the arms differ
    runs: list[ReportedRun]
    task: str = ""

    @property
    def counted(self) -> list[ReportedRun]:
        """An unfinished run's last score is not a final score. Nor is a repeated seed a new one."""
        return list({run.config["seed"]: run for run in self.runs if run.status == "finished" and run.scores}.values())

    @property
    def unfinished(self) -> list[ReportedRun]:
        """Those that have a score all the same."""
        return [run for run in self.runs if run.status != "finished" and run.scores]

    def scores(self, which: str) -> list[float]:
        return [run.scores[which] for run in self.counted if which in run.scores]


def run_folders(folder: Path) -> list[Path]:
    """A first stage stands for its run only until the second has begun."""
    found = [path.parent for path in sorted(folder.glob("**/summary.json")) if path.with_name("config.yaml").exists()]
    return [path for path in found if path.name != FIRST_STAGE or path.parent not in found]


def find_runs(folders: Sequence[Path]) -> list[ReportedRun]:
    found = {path.resolve(): RunFolder(path) for folder in folders for path in run_folders(folder)}
    names = Counter(path.name for path in found)
    runs = []
    for path, folder in found.items():
        is_vague = names[path.name] > 1 or path.name == FIRST_STAGE
        name = f"{path.parent.name}/{path.name}" if is_vague else path.name
        config = _config(folder.path, folder.config_file.read_bytes())
        runs.append(ReportedRun(folder, name, folder.status(), config, folder.summary(), folder.metrics()))
    return runs


@lru_cache(1024)
def _config(path: Path, content: bytes) -> Values:
    """Checking a config would be most of a renewal's work, so each `content` is checked once, and shared."""
    return RunFolder(path).config()


def sort_into_arms(runs: Sequence[ReportedRun]) -> list[Arm]:
    settings = [identity(run.config) | {"steps": run.config["steps"]} for run in runs]
    wider = [without(run.config, marked_keys(run.config, "location")) for run in runs]
    # If two runs differ in nothing but a setting for speed or the like, that setting is being compared.
    twins = defaultdict(list)
    for one, wide in zip(settings, wider, strict=True):
        twins[repr(one)].append(wide)
    compared = [key for some in twins.values() for key in differing_keys(some)]
    for one, wide in zip(settings, wider, strict=True):
        one |= {key: wide.get(key) for key in compared}
        del one["seed"]
    differing = differing_keys(settings)
    arms: dict[str, Arm] = {}
    for run, one, task in zip(runs, settings, _task_names(runs), strict=True):
        own = {key: one.get(key) for key in differing}
        arms.setdefault(repr((own, task)), Arm("", own, [], task)).runs.append(run)
    naming = _naming_keys(list(arms.values()), differing)
    for arm in arms.values():
        named = (key for key in naming if arm.settings[key] is not None or key not in GROUP_NAMES)
        words = [f"{GROUP_NAMES.get(key, key)}={arm.settings[key]}" for key in named]
        arm.label = " ".join(words) or f"method={arm.runs[0].config['method']['name']}"
    return list(arms.values())


def _task_names(runs: Sequence[ReportedRun]) -> list[str]:
    """Two runs get one name only if they were scored on the same tasks. It says as much as tells them apart."""
    settings = [run.task_settings for run in runs]
    # Older runs have only `split`, which changes with the prompt too.
    key = "split" if any(run.summary.get("split") and not run.summary.get(EVALUATED) for run in runs) else EVALUATED
    digests = {repr(one): run.summary[key] for run, one in zip(runs, settings, strict=True) if run.summary.get(key)}
    # By each short name, the different tasks that have it, with their settings.
    namesakes: dict[str, dict] = defaultdict(dict)
    tasks = []
    for run, one in zip(runs, settings, strict=True):
        digest = run.summary.get(key) or digests.get(repr(one))  # a run that failed to start has none
        task = run.task(with_folders=True), one.get("env.size"), digest
        tasks.append(task)
        namesakes[run.task(with_folders=False)].setdefault(task, one)
    names = {}
    for name, some in namesakes.items():
        keys = differing_keys(list(some.values()))
        longer = {task: " ".join([name, *(f"{key}={one.get(key)}" for key in keys)]) for task, one in some.items()}
        counts = Counter(longer.values())
        for task, words in longer.items():
            names[task] = words if counts[words] == 1 else f"{words} task set {task[-1]}"
    return [names[task] for task in tasks]


def runs_of(arms: Sequence[Arm]) -> list[ReportedRun]:
    return [run for arm in arms for run in arm.runs]


def by_task(arms: Sequence[Arm]) -> dict[str, list[Arm]]:
    return {task: [arm for arm in arms if arm.task == task] for task in dict.fromkeys(arm.task for arm in arms)}


def differing_keys(settings: Sequence[Values]) -> list[str]:
    """An empty section differs from a filled one by that one's keys."""
    keys = dict.fromkeys(key for one in settings for key, value in one.items() if value != {})
    return [key for key in keys if len({repr(one.get(key)) for one in settings}) > 1]


def _naming_keys(arms: list[Arm], differing: list[str]) -> list[str]:
    """As few keys as tell the arms apart, the groups' names first."""
    naming: list[str] = []
    for key in sorted(differing, key=lambda key: key not in GROUP_NAMES):
        values = defaultdict(set)
        for arm in arms:
            values[repr([arm.settings[name] for name in naming])].add(repr(arm.settings[key]))
        if any(len(some) > 1 for some in values.values()):
            naming.append(key)
    return naming

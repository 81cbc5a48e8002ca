"""What `claw eval` is to score: a run's checkpoint or a plain model, with the settings that it is scored under."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from claw.commands.build import open_env
from claw.commands.starts import Starts
from claw.components import Components
from claw.config.checks import flatten, parse_arguments, unknown_key
from claw.config.commands import EvaluationConfig
from claw.config.compose import CONF, compose, compose_plain, to_plain
from claw.config.conflicts import runnable
from claw.config.errors import explained
from claw.config.schema import Config, EnvConfig, Split, SplitBy, Tuning
from claw.config.sources import ChatConfig, ProgramsConfig
from claw.config.stored import reopened
from claw.config.trust import untrusted_keys
from claw.envs.qa import gym
from claw.errors import ClawError
from claw.model import machine
from claw.results.console import SPLIT_NAMES
from claw.results.folder import RunFolder
from claw.results.trained import TRAINED_BEFORE, names_trained_on
from claw.services.http.access import remote_urls

USED_SECTIONS = "method", "env", "reward", "hardware", "engine", "model", "seed", "sampling", "train", "eval"
TASK_FILE_KEYS = ("env.tasks=", "env.split=", "env.test_tasks=", "env.test_split=", "eval.")


@dataclass
class Subject:
    """One set of weights, and the tasks to score it on."""

    config: Config
    changed: set[str]  # the keys that the command line sets
    folder: RunFolder | None = None
    step: int | None = None  # None is the base model

    @property
    def name(self) -> str:
        if self.step is not None:
            return f"Step {self.step}"
        return "The base model" if self.folder else self.config.model.path

    @property
    def test_file(self) -> str | None:
        return _test_set(self.config) if self.config.eval.split is Split.test else None

    @property
    def tasks_name(self) -> str:
        whole_file = not self.config.eval.held_out_share and "env.tasks" in self.changed
        file = self.test_file or (whole_file and self.config.env.option("tasks"))
        return f"tasks of {file}" if file else f"{SPLIT_NAMES[self.config.eval.split]} tasks"

    def trained_on(self, split: str | None) -> Collection[str]:
        """The names of what its weights have seen. Of its run's own held-out tasks, the summary has that already."""
        summary = self.folder.summary() if self.folder else {}
        if split and summary.get("split") == split:
            return summary.get(TRAINED_BEFORE, ())
        return self._all_trained_on

    @cached_property
    def _all_trained_on(self) -> set[str]:
        return names_trained_on(self.folder.path if self.folder else self.config.model.path)

    @property
    def has_own_tasks(self) -> bool:
        """Whether these are the tasks that the run itself was evaluated on."""
        return not {key for key in self.changed if key.startswith(("env.", "eval."))} - {"env.url"}


def find_subjects(paths: list[Path], settings: EvaluationConfig, arguments: list[str]) -> list[Subject]:
    """A path is a run's folder, or one of its checkpoints. With none, the arguments describe a plain model."""
    checkpoints = [one.strip() for one in settings.checkpoint.split(",")]
    if not paths:
        if checkpoints not in (["final"], ["base"]):
            raise ClawError("Only a run has checkpoints. Give its folder first.")
        if not any(one.startswith(("model=", "model.path=", "env=")) for one in arguments):
            raise ClawError(
                "Give a run's folder first, or a model and its tasks: model.path=MODEL env=qa env.tasks=FILE"
            )
        return [_plain_model(arguments)]
    if max(len(paths), len(checkpoints)) > 2:
        raise ClawError("claw eval compares two at a time. For more, use claw report.")
    pairs = list(zip(paths * 2, checkpoints * 2, strict=False))[: max(len(paths), len(checkpoints))]
    return [_checkpoint(path, checkpoint, arguments, settings.trust) for path, checkpoint in pairs]


def open_subject(subject: Subject, stack: ExitStack) -> Any:
    """Returns the source, with the subject's weights published."""
    config, run, step = subject.config, subject.folder, subject.step
    machine.tune_process(config.hardware)
    stack.enter_context(machine.torch_settings(config.hardware))
    if run:
        starts = Starts.of_model(run, config)
        stack.enter_context(starts.held())
        starts.check(with_weights=step is None or config.model.tuning is Tuning.lora)
    source = open_env(components := Components(config, stack))
    if run and step is not None:
        components.load_weights(run.checkpoints.weights(step))
    components.publisher.publish(step or 0)
    return source


def refuse_unsearchable(subject: Subject) -> None:
    if not isinstance(env := subject.config.env, EnvConfig):
        raise ClawError(f"A search replays partial episodes of one environment, and env={env.name} is none.")
    if not subject.config.sampling.temperature:
        raise ClawError("Greedy replies are all alike, so there is nothing to search. Raise sampling.temperature.")


def _plain_model(arguments: list[str]) -> Subject:
    with explained(arguments):
        config = compose(arguments)
    _refuse_without_tasks(config)
    given = parse_arguments([one for one in arguments if one.startswith(TASK_FILE_KEYS)])
    changes = _with_test_file(given, config.env.name)
    return Subject(_changed(to_plain(config), changes, trust=True), set(dict(flatten(changes))))


def _checkpoint(path: Path, checkpoint: str, arguments: list[str], trust: bool) -> Subject:
    if path.resolve().parent.name == "checkpoints" and path.resolve().name.startswith("step-"):
        path, checkpoint = path.resolve().parents[1], path.resolve().name.removeprefix("step-")
    new_reward = ("reward=", "+reward") if any(one.startswith("reward=") for one in arguments) else ()
    groups = [argument for argument in arguments if argument.startswith(("engine=", "hardware=", *new_reward))]
    folder, given = RunFolder(path), parse_arguments([one for one in arguments if one not in groups])
    changes = _with_test_file(given, folder.config()["env"]["name"])
    config = _changed(_with_groups(folder.config(), groups), changes, trust)
    if not trust:
        _refuse_untrusted(to_plain(config), changes)
    _refuse_without_tasks(config)
    if _test_set(config) and "episodes" in changes.get("eval", {}):  # a survey would take the file's first rows
        config.eval.split_by = SplitBy.identity
    step = None if checkpoint == "base" else folder.find_checkpoint(checkpoint)
    return Subject(config, set(dict(flatten(changes))), folder, step)


def _refuse_without_tasks(config: Config) -> None:
    if isinstance(config.env, ProgramsConfig) and not config.env.tasks:
        raise ClawError("This run's programs chose their own tasks, so there are none to score. Give env.tasks=FILE.")
    if isinstance(config.env, ChatConfig) and not config.env.evaluates:
        raise ClawError("A chat has no held-out tasks to score. Its page compares the base model with the served one.")
    if not config.env.evaluates:
        raise ClawError("env=none has no tasks. Give some: claw eval model.path=RUN_DIR/adapter env=qa env.tasks=FILE")


def _refuse_untrusted(config: dict[str, Any], changes: dict[str, Any]) -> None:
    values, typed_in = dict(flatten(config)), dict(flatten(changes))
    if named := [
        f"{key}={values[key]}" for key in [*untrusted_keys(config), *remote_urls(config)] if key not in typed_in
    ]:
        what = "code to run, or a server that would get your key"
        raise ClawError(f"This run's config names {what}: {', '.join(named)}. If you trust it, add trust=true.")


def _test_set(config: Config) -> str | None:
    file, split = config.env.option("test_tasks"), config.env.option("test_split")
    return file or (split and f"the split {split}")


def _current_env_keys(name: str) -> list[str]:
    """A stored run may be older than some of its environment's keys."""
    with explained():
        return list(compose_plain([f"env={name}"])["env"]) if (CONF / "env" / f"{name}.yaml").exists() else []


def _with_test_file(changes: dict[str, Any], env_name: str) -> dict[str, Any]:
    """Treats a task file on the command line as the test set. If the environment takes none, evaluates on all of it."""
    env, given = changes.get("env", {}), changes.get("eval", {})
    if "split" in given or not (file := env.get("test_tasks") or env.get("tasks")):
        return changes
    if "test_tasks" not in _current_env_keys(env_name) or str(file).startswith(gym.PREFIX):
        return changes | {"eval": {"split": "train", "held_out_share": 0} | given}
    test_set = {"test_tasks": file, "test_split": env.get("test_split") or (env.get("tasks") and env.get("split"))}
    return changes | {"env": env | test_set, "eval": {"split": "test", "episodes": None} | given}


def _with_groups(stored: dict[str, Any], choices: list[str]) -> dict[str, Any]:
    """By default a stored run is scored with the embedded engine, and with none of its own URLs."""
    given = dict(choice.partition("=")[::2] for choice in choices)
    hosted = stored["hardware"]["name"] == "tinker"
    if "hardware" in given and (given["hardware"] == "tinker") != hosted:
        raise ClawError("A run on Tinker, and no other, is scored there. Leave hardware out, or use claw export first.")
    given = {"engine": "tinker" if hosted else "transformers"} | given
    groups = given.keys() & {"engine", "hardware", "reward"}
    with explained():
        chosen = compose_plain([f"{key}={value}" for key, value in given.items()])
    stored |= {group: chosen[group] for group in groups}
    stored["hardware"] |= {} if "hardware" in groups else {"learners": 0, "cluster": None}
    for env in (stored["env"], *(stored["env"]["parts"].values() if stored["env"]["name"] == "mix" else ())):
        env |= {key: value for key, value in {"url": None, "port": 0}.items() if key in env}
    return stored


def _changed(stored: dict[str, Any], changes: dict[str, Any], trust: bool) -> Config:
    known = [key for key, _ in flatten(stored)] + [f"env.{key}" for key in _current_env_keys(stored["env"]["name"])]
    for key, _ in flatten(changes):
        if key not in known and not key.startswith("reward.arguments."):
            raise unknown_key(key, known)
    return runnable(reopened(stored, changes, trust, USED_SECTIONS))

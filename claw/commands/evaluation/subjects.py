"""What `claw eval` is to score: a checkpoint, a plain model or a server, with the settings that it is scored under."""

from collections.abc import Collection
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from claw.commands.build import open_env
from claw.commands.choice import with_fitting_prompt
from claw.commands.reopening import current_env_keys, reopen, with_groups
from claw.commands.starts import Starts
from claw.components import Components
from claw.config.addresses import shown_url
from claw.config.arguments import parse_arguments
from claw.config.checks import Values, flat
from claw.config.commands import EvaluationConfig
from claw.config.compose import compose, to_plain
from claw.config.errors import explained
from claw.config.migrations import environments
from claw.config.schema import Config, EnvConfig, Split, SplitBy, Tuning
from claw.config.sources import ChatConfig, MixConfig, ProgramsConfig
from claw.config.stored import given_keys
from claw.endpoint.run_prompt import RunPrompt
from claw.engines.remote_policy import RemotePolicy
from claw.envs.qa import gym
from claw.errors import ClawError
from claw.model.hardware import machine
from claw.results.console import SPLIT_NAMES
from claw.results.folder import RunFolder
from claw.results.trained import TRAINED_BEFORE, names_trained_on

USED_SECTIONS = "method", "env", "reward", "hardware", "engine", "model", "seed", "sampling", "train", "eval"
TASK_FILE_KEYS = ("env.tasks=", "env.split=", "env.test_tasks=", "env.test_split=", "eval.")


@dataclass
class Subject:
    """One set of weights, and the tasks to score it on."""

    config: Config
    changed: set[str]  # the keys that the command line sets
    folder: RunFolder | None = None
    step: int | None = None  # None is the base model
    url: str | None = None  # of a server that replies in the place of the weights
    served_model: str | None = None  # its name there
    show_choices: bool = False

    @property
    def name(self) -> str:
        if self.url:
            return f"{self.served_model} at {shown_url(self.url)}"
        if self.step is not None:
            return f"Step {self.step}"
        return "The base model" if self.folder else self.config.model.path

    @property
    def tasks_name(self) -> str:
        config = self.config
        if config.eval.split is Split.test and _test_set(config):
            return f"tasks of {_test_set(config)}"
        if "env.tasks" in self.changed and not config.eval.held_out_share:
            return f"tasks of {config.env.option('tasks')}"
        return f"{SPLIT_NAMES[config.eval.split]} tasks"

    def trained_on(self, split: str | None) -> Collection[str]:
        """The names of what its weights have seen. For its run's own split, the summary has what matters."""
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
        return not any(key.startswith(("env.", "eval.")) for key in self.changed - {"env.url"})


def find_subjects(paths: list[Path], settings: EvaluationConfig, arguments: list[str]) -> list[Subject]:
    """A path is a run's folder, or one of its checkpoints. With none, the arguments describe a plain model."""
    subjects = _weights(paths, settings.checkpoint or ("base" if settings.url else "final"), arguments, settings.trust)
    if not settings.url:
        return subjects
    if len(subjects) > 1:
        raise ClawError("claw eval compares two at a time. Beside url, give one run and at most one checkpoint.")
    env = subjects[0].config.env
    if not isinstance(env, EnvConfig | MixConfig):
        raise ClawError(f"url scores a server on an environment's tasks, and env={env.name} is none. Leave url out.")
    server = replace(
        subjects[0], step=None, url=settings.url, served_model=settings.model, show_choices=settings.show_choices
    )
    return [*subjects, server] if settings.checkpoint else [server]


def _weights(paths: list[Path], checkpoint: str, arguments: list[str], trust: bool) -> list[Subject]:
    checkpoints = [one.strip() for one in checkpoint.split(",")]
    if not paths:
        if checkpoints not in (["final"], ["base"]):
            raise ClawError("Only a run has checkpoints. Give its folder first.")
        if not any(one.startswith(("model=", "model.path=", "env=")) for one in arguments):
            raise ClawError(
                "Give a run's folder first, or a model and its tasks: model.path=MODEL env=qa env.tasks=FILE"
            )
        return [_plain_model(arguments)]
    count = max(len(paths), len(checkpoints))
    if count > 2:
        raise ClawError("claw eval compares two at a time. For more, use claw report.")
    pairs = [(paths[0], checkpoints[0]), (paths[-1], checkpoints[-1])][:count]
    return [_with_tasks(find_checkpoint(path, name, arguments, trust, USED_SECTIONS)) for path, name in pairs]


def open_subject(subject: Subject, stack: ExitStack) -> Any:
    """Returns the source, with the subject's weights published."""
    components = open_components(subject, stack)
    if subject.url:
        context = subject.config.model.context_tokens
        policy = RemotePolicy(subject.url, subject.served_model, components.template, context, subject.show_choices)
        components.policy, subject.served_model = stack.enter_context(closing(policy)), policy.model
        return open_env(components)
    source = open_env(components)
    publish(subject, components)
    return source


def open_components(subject: Subject, stack: ExitStack) -> Components:
    config = subject.config
    machine.tune_process(config.hardware)
    stack.enter_context(machine.torch_settings(config.hardware))
    if subject.folder:
        starts = Starts.of_model(subject.folder, config)
        stack.enter_context(starts.held())
        if not subject.url:
            starts.check(with_weights=subject.step is None or config.model.tuning is Tuning.lora)
    return Components(config, stack)


def publish(subject: Subject, components: Components) -> None:
    if subject.folder and subject.step is not None:
        components.own_weights.load_weights(subject.folder.checkpoints.weights(subject.step))
    components.publisher.publish(subject.step or 0)


def refuse_unsearchable(subject: Subject) -> None:
    env = subject.config.env
    if not isinstance(env, EnvConfig):
        raise ClawError(f"A search replays partial episodes of one environment, and env={env.name} is none.")
    if not subject.config.sampling.temperature:
        raise ClawError("Greedy replies are all alike, so there is nothing to search. Raise sampling.temperature.")


def _plain_model(arguments: list[str]) -> Subject:
    with explained(arguments):
        config = compose(arguments)
    _refuse_without_tasks(config)
    config = with_fitting_prompt(config, given_keys(arguments))
    given = parse_arguments([one for one in arguments if one.startswith(TASK_FILE_KEYS)])
    changes = _with_test_file(given, config.env.name)
    return Subject(reopen(to_plain(config), changes, True, USED_SECTIONS), set(flat(changes)))


def find_checkpoint(
    path: Path, checkpoint: str, arguments: list[str], trust: bool, sections: Collection[str]
) -> Subject:
    """Only the `sections` that the command uses need trust."""
    resolved = path.resolve()
    if resolved.match("checkpoints/step-*"):
        path, checkpoint = resolved.parents[1], resolved.name.removeprefix("step-")
    new_reward = ("reward=", "+reward") if any(one.startswith("reward=") for one in arguments) else ()
    groups = [argument for argument in arguments if argument.startswith(("engine=", "hardware=", *new_reward))]
    given = parse_arguments([one for one in arguments if one not in groups])
    folder = RunFolder(path)
    stored = _with_groups(folder.config(), groups)
    changes = _with_test_file(given, stored["env"]["name"])
    config = reopen(stored, changes, trust, sections)
    if isinstance(config.env, EnvConfig) and config.env.option("choices") == "auto" and "tasks" in given.get("env", {}):
        config.env.options["choices"] = list(RunPrompt.of(folder).choices)  # and not the scored file's own answers
    step = None if checkpoint == "base" else folder.find_checkpoint(checkpoint)
    return Subject(config, set(flat(changes)), folder, step)


def _with_tasks(subject: Subject) -> Subject:
    _refuse_without_tasks(subject.config)
    if _test_set(subject.config) and "eval.episodes" in subject.changed:  # a survey would take the file's first rows
        subject.config.eval.split_by = SplitBy.identity
    return subject


def _refuse_without_tasks(config: Config) -> None:
    if isinstance(config.env, ProgramsConfig) and not config.env.tasks:
        raise ClawError("This run's programs chose their own tasks, so there are none to score. Give env.tasks=FILE.")
    if isinstance(config.env, ChatConfig) and not config.env.evaluates:
        raise ClawError("A chat has no held-out tasks to score. Its page compares the base model with the served one.")
    if not config.env.evaluates:
        raise ClawError("env=none has no tasks. Give some: claw eval model.path=RUN_DIR/adapter env=qa env.tasks=FILE")


def _test_set(config: Config) -> str | None:
    file, split = config.env.option("test_tasks"), config.env.option("test_split")
    return file or (split and f"the split {split}")


def _with_test_file(changes: Values, env_name: str) -> Values:
    """Treats a task file on the command line as the test set. If the environment takes none, evaluates on all of it."""
    env, given = changes.get("env", {}), changes.get("eval", {})
    file = env.get("test_tasks") or env.get("tasks")
    if "split" in given or not file:
        return changes
    if "env.test_tasks" not in current_env_keys(env_name) or str(file).startswith(gym.PREFIX):
        return changes | {"eval": {"split": "train", "held_out_share": 0} | given}
    test_set = {"test_tasks": file, "test_split": env.get("test_split") or (env.get("tasks") and env.get("split"))}
    return changes | {"env": env | test_set, "eval": {"split": "test", "episodes": None} | given}


def _with_groups(stored: Values, choices: list[str]) -> Values:
    """By default a stored run is scored with the embedded engine, and with none of its own URLs."""
    is_hosted = stored["hardware"]["name"] == "tinker"
    stored["hardware"] |= {"learners": 0, "cluster": None}
    stored = with_groups(stored, ["engine=tinker" if is_hosted else "engine=transformers", *choices])
    if (stored["hardware"]["name"] == "tinker") != is_hosted:
        raise ClawError("A run on Tinker, and no other, is scored there. Leave hardware out, or use claw export first.")
    for env in environments(stored).values():
        env |= {key: value for key, value in {"url": None, "port": 0}.items() if key in env}
    return stored

"""`claw eval`: scores one of a run's checkpoints, or its base model."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import reduce
from operator import getitem
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import urlsplit

from claw.commands.build import open_source
from claw.components import Components
from claw.config.checks import flatten, unknown_key
from claw.config.commands import EvaluationConfig
from claw.config.compose import CONF, compose_plain, from_plain, runnable, to_plain
from claw.config.errors import explained
from claw.config.schema import Config, Split
from claw.config.sources import ChatConfig, ProgramsConfig
from claw.config.trust import untrusted_keys
from claw.envs.qa import gym
from claw.envs.taskfiles.values import normalize_text
from claw.errors import ClawError
from claw.model import machine
from claw.model.revisions import pinned
from claw.records import Episode, Group, Message, episodes_of, readable_text
from claw.results.console import SPLIT_NAMES, say, show_table
from claw.results.folder import RunFolder
from claw.results.metrics import mean_measures
from claw.results.report import tables
from claw.results.report.statistics import mean, share
from claw.rewards.scorer import Reads
from claw.services.http.access import is_loopback


def evaluate(run_dir: Path, settings: EvaluationConfig, groups: list[str], changes: dict[str, Any]) -> None:
    folder, checkpoint, best_of = RunFolder(run_dir), settings.checkpoint, settings.best_of
    changes = _with_test_file(changes, folder.config()["env"]["name"])
    config = _evaluation_config(folder.config(), groups, changes)
    if not settings.trust:
        _refuse_untrusted(to_plain(config), changes)
    if isinstance(config.env, ProgramsConfig) and not config.env.tasks:
        raise ClawError("This run's programs chose their own tasks, so there are none to score. Give env.tasks=FILE.")
    if not config.env.evaluates:
        raise ClawError("A chat has no held-out tasks to score. Its page compares the base model with the served one.")
    _refuse_trained_tasks(config, from_plain(folder.config()))
    step = None if checkpoint == "base" else folder.find_checkpoint(checkpoint)
    who, tasks = "The base model" if step is None else f"Step {step}", f"{SPLIT_NAMES[config.eval.split]} tasks"
    test_file = _test_set(config) if config.eval.split is Split.test else None
    if file := test_file or (not config.eval.held_out_share and changes.get("env", {}).get("tasks")):
        tasks = f"tasks of {file}"
    machine.tune_process(config.hardware)
    with machine.torch_settings(config.hardware), pinned(folder.revisions()), ExitStack() as stack:
        components = Components(config, stack)
        if best_of > 1 and (Reads.next_state in components.reward_reads or isinstance(config.env, ChatConfig)):
            remedy = "reward=agentrm reward.model=MODEL"
            raise ClawError(f"best_of needs tasks to play, and a reward that chooses: {remedy}.")
        source = open_source(components)
        if not {key for key, _ in flatten(changes) if key.startswith(("env.", "eval."))} - {"env.url"}:
            folder.refuse_other_tasks(source.split_digest())
        if step is not None:
            components.network.load_weights(folder.checkpoints.weights(step))
        components.publisher.publish(step or 0)
        groups_once = source.evaluate(step or 0)
        if test_file and step and (seen := _trained_on(folder, groups_once)):
            say(f"Warning: the run trained on {seen} of these tasks, so the score is too good.", "yellow")
        if best_of == 1:
            return _show(groups_once, who, tasks)
        config.eval.episodes_per_task, config.eval.temperature = best_of, config.sampling.temperature
        tried = source.evaluate(step or 0)
    _show_failures(list(episodes_of(groups_once + tried)))
    table = _best_of_table(groups_once, tried, f"{who}, on {len(groups_once)} {tasks}")
    show_table(table.title, table.columns, table.rows)
    return tables.write_csv(table, run_dir / "search.csv")


def _trained_on(folder: RunFolder, groups: list[Group]) -> int:
    def asked(messages: list[Message]) -> str:
        return normalize_text(" ".join(readable_text(message) for message in messages if message["role"] != "system"))

    rows = (row for row in folder.episodes() if row["kind"] == "train" and row["turns"])
    trained = {asked(row["turns"][0]["messages"]) for row in rows}
    return sum(asked(turn.messages) in trained for group in groups for turn in group.episodes[0].turns[:1])


def _show(groups: list[Group], who: str, tasks: str) -> None:
    episodes = list(episodes_of(groups))
    if (tries := len(episodes) // max(1, len(groups))) > 1:
        rate = mean([fmean(episode.success for episode in group.episodes) for group in groups])
        say(f"{who}: success {rate} ({tries} tries at each of {len(groups)} {tasks}; 95% bootstrap over tasks)")
    else:
        solved = sum(episode.success for episode in episodes)
        say(f"{who}: success {share(solved, len(groups))} ({solved} of {len(groups)} {tasks}; 95% Wilson interval)")
    _show_failures(episodes)
    for name in mean_measures(episodes):
        say(f"{name}: {mean([episode.measures[name] for episode in episodes if name in episode.measures])}")


def _show_failures(episodes: list[Episode]) -> None:
    for cause, count in Counter(episode.failure.cause for episode in episodes if episode.failure).items():
        say(f"{count} of {len(episodes)} episodes failed with {cause}.")


def _refuse_untrusted(config: dict[str, Any], changes: dict[str, Any]) -> None:
    values, typed_in = dict(flatten(config)), dict(flatten(changes))
    urls = {key: url for key, url in values.items() if key.endswith(".url") and url}
    remote = [key for key, url in urls.items() if not is_loopback(urlsplit(url).hostname)]
    if named := [f"{key}={values[key]}" for key in [*untrusted_keys(config), *remote] if key not in typed_in]:
        what = "code to run, or a server that would get your key"
        raise ClawError(f"This run's config names {what}: {', '.join(named)}. If you trust it, add trust=true.")


def _refuse_trained_tasks(changed: Config, trained: Config) -> None:
    now, then = changed.eval, trained.eval
    new_validation = now.split is Split.validation and then.split is not Split.validation
    no_test_set = now.split is Split.test and _test_set(trained) and not _test_set(changed)
    if new_validation or no_test_set or (now.split is not Split.train and now.held_out_share > then.held_out_share):
        remedy = "Leave eval.split, eval.held_out_share and the test set unchanged."
        raise ClawError(f"The run trained on some of those tasks. {remedy}")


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


def _evaluation_config(stored: dict[str, Any], choices: list[str], changes: dict[str, Any]) -> Config:
    """Applies the changes to the stored config. By default it uses the embedded engine, and none of the run's URLs."""
    given = {"engine": "transformers"} | dict(choice.partition("=")[::2] for choice in choices)
    groups = given.keys() & {"engine", "hardware", "reward"}
    with explained():
        chosen = compose_plain([f"{key}={value}" for key, value in given.items()])
    stored |= {group: chosen[group] for group in groups}
    stored["hardware"] |= {} if "hardware" in groups else {"learners": 0, "cluster": None}
    stored["env"] |= {key: value for key, value in {"url": None, "port": 0}.items() if key in stored["env"]}
    known = [key for key, _ in flatten(stored)] + [f"env.{key}" for key in _current_env_keys(stored["env"]["name"])]
    for key, value in flatten(changes):
        if key not in known and not key.startswith("reward.arguments."):
            raise unknown_key(key, known)
        *parents, leaf = key.split(".")
        reduce(getitem, parents, stored)[leaf] = value
    return runnable(from_plain(stored))


def _best_of_table(single: Sequence[Group], tried: Sequence[Group], title: str) -> tables.Table:
    """The reward picks the best try, and the environment decides success. A try without a score is never picked."""
    count, usual = len(tried[0].episodes), [episode.success for episode in episodes_of(single)]
    at_random = [fmean(episode.success for episode in group.scored or group.episodes) for group in tried]
    best = [
        max(group.episodes, key=lambda one: -math.inf if one.outcome is None else one.outcome).success
        for group in tried
    ]
    ceiling = [any(episode.success for episode in group.episodes) for group in tried]
    greedy = all(turn.completion.temperature == 0 for episode in episodes_of(single) for turn in episode.turns)
    estimates = {
        "greedy" if greedy else "one try": share(sum(usual), len(usual)),
        f"a random pick of {count}": mean(at_random),
        f"best of {count}": share(sum(best), len(best)),
        f"any of {count} (the ceiling)": share(sum(ceiling), len(ceiling)),
        "best less random, task by task": mean([one - other for one, other in zip(best, at_random, strict=True)]),
    }
    rows = [[name, *(round(value, 3) for value in vars(one).values())] for name, one in estimates.items()]
    return tables.Table(f"{title}, with 95% intervals", ["choice", "success", "low", "high"], rows)

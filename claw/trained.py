"""What can be done with a run's checkpoints: score one, or export it as a plain model."""

import shlex
import tempfile
from collections import Counter
from contextlib import ExitStack
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel

from claw.build import open_source
from claw.config.checks import flatten, unknown_key
from claw.config.compose import compose, from_plain, to_plain
from claw.config.mistakes import explained
from claw.config.schema import Config, EvalConfig, Split
from claw.errors import ClawError
from claw.model.loading import load_template
from claw.model.network import open_up
from claw.records import episodes_of
from claw.report.statistics import share
from claw.sources.stage import Stage
from claw.tracking.console import SPLIT_NAMES, say
from claw.tracking.files import replacing
from claw.tracking.folder import RunFolder
from claw.tracking.measures import mean_measures


def evaluate(run_dir: Path, checkpoint: str, changes: dict[str, Any]) -> None:
    folder = RunFolder(run_dir)
    config = _changed(folder.config(), changes)
    if config.env.name == "chat":
        raise ClawError("A chat has no held-out tasks to score. Its page compares the base model with the served one.")
    _refuse_trained_tasks(config.eval, from_plain(folder.config()).eval)
    step = None if checkpoint == "base" else _find(folder, checkpoint)
    with ExitStack() as stack:
        stage = Stage(config, lambda: Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)
        source = open_source(stage)
        if step is not None:
            stage.network.load_adapter(folder.checkpoints.path(step) / "adapter")
        stage.publisher.publish(step or 0)
        episodes = list(episodes_of(source.evaluate(step or 0)))
    solved = sum(episode.success for episode in episodes)
    tasks = f"{solved} of {len(episodes)} {SPLIT_NAMES[config.eval.split]} tasks"
    who = "The base model" if step is None else f"Step {step}"
    say(f"{who}: success {share(solved, len(episodes))} ({tasks}; 95% Wilson interval)")
    for cause, count in Counter(episode.failure.cause for episode in episodes if episode.failure).items():
        say(f"{count} failed with {cause}, and count as unsolved.")
    for name, value in mean_measures(episodes).items():
        say(f"{name}: {value:.3f}")


def export(run_dir: Path, checkpoint: str, target: Path | None) -> None:
    folder = RunFolder(run_dir)
    config, step = from_plain(folder.config()), _find(folder, checkpoint)
    target = (target or run_dir / f"model-step-{step}").absolute()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise ClawError(f"{target} is not empty. Remove it, or choose another folder with to=FOLDER.")
    tokenizer = load_template(config.model).tokenizer
    # In bf16 a small update would round away.
    base = transformers.AutoModelForCausalLM.from_pretrained(config.model.path, dtype=torch.float32)
    merged = PeftModel.from_pretrained(base, folder.checkpoints.path(step) / "adapter").merge_and_unload()
    with replacing(target) as draft:
        merged.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        open_up(draft)
    say(f"Step {step} is merged into {target}")
    say(f"To serve it unrounded: vllm serve {shlex.quote(str(target))} --dtype float32")


def _find(folder: RunFolder, checkpoint: str) -> int:
    steps = folder.checkpoints.steps()
    scores = {row["step"]: row["eval/success"] for row in folder.metrics() if "eval/success" in row}
    named = {"final": max(steps), "best": folder.checkpoints.best(scores)} if steps else {}
    step = (named | {str(step): step for step in steps}).get(checkpoint)
    if step is None:
        offered = ", ".join(map(str, [*named, *steps])) or "none"
        raise ClawError(f"{folder.path} has no checkpoint '{checkpoint}'. It has: {offered}.")
    if not folder.checkpoints.whole(step):
        raise ClawError(f"{folder.checkpoints.path(step)} is damaged. Choose another with checkpoint=STEP.")
    return step


def _refuse_trained_tasks(now: EvalConfig, then: EvalConfig) -> None:
    new_validation = now.split is Split.validation and then.split is not Split.validation
    if new_validation or (now.split is not Split.train and now.held_out_share > then.held_out_share):
        raise ClawError(
            "The run trained on some of those tasks. Leave eval.split and eval.held_out_share as they were."
        )


def _changed(stored: dict[str, Any], changes: dict[str, Any]) -> Config:
    """The run's servers are long gone, and for one evaluation the embedded engine is the quickest to start."""
    groups = {key: changes.pop(key) for key in ("engine", "hardware") if isinstance(changes.get(key), str)}
    groups = {"engine": "transformers"} | groups
    with explained():
        chosen = to_plain(compose([f"{group}={option}" for group, option in groups.items()]))
    stored |= {group: chosen[group] for group in groups}
    stored["env"] |= {key: value for key, value in {"url": None, "port": 0}.items() if key in stored["env"]}
    known = [key for key, _ in flatten(stored)]
    for key, value in flatten(changes):
        if key not in known:
            raise unknown_key(key, known)
        *parents, leaf = key.split(".")
        reduce(getitem, parents, stored)[leaf] = value
    return from_plain(stored)

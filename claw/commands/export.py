"""`claw export`: merges a checkpoint into its base model."""

import shlex
from pathlib import Path

import torch

from claw.config.commands import ExportConfig
from claw.config.compose import from_plain
from claw.config.schema import Tuning
from claw.model import machine
from claw.model.files import load_model, make_readable, merged
from claw.model.loading import load_template, save_tokenizer
from claw.model.revisions import pinned
from claw.results.console import say
from claw.results.files import atomic_write, fresh_folder
from claw.results.folder import RunFolder


def export(run_dir: Path, settings: ExportConfig) -> None:
    folder = RunFolder(run_dir)
    config, step = from_plain(folder.config()), folder.find_checkpoint(settings.checkpoint)
    machine.tune_process(config.hardware)
    target = fresh_folder(settings.to or run_dir / f"model-step-{step}")
    with pinned(folder.revisions()):
        template, weights = load_template(config.model), folder.checkpoints.weights(step)
        if config.model.tuning is Tuning.full:
            model = load_model(str(weights), torch.float32)
        else:
            model = merged(load_model(config.model.path, torch.float32), weights)
    with atomic_write(target) as draft:
        model.to(getattr(torch, settings.dtype)).save_pretrained(draft)
        save_tokenizer(template, draft)
        make_readable(draft)
    say(f"Step {step} is merged into {target}")
    # Only a model that claw can show pictures to is exported with its image processor.
    text_only = " --language-model-only" * (hasattr(model.config, "vision_config") and not template.vision)
    say(f"To serve it: vllm serve {shlex.quote(str(target))} --dtype {settings.dtype}{text_only}")

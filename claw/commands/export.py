"""`claw export`: merges a checkpoint into its base model, or fetches its adapter from Tinker."""

import shlex
from pathlib import Path

import torch

from claw.commands.starts import Starts
from claw.config.commands import ExportConfig
from claw.config.schema import Config, Quantization, Tuning
from claw.config.stored import reopened
from claw.errors import ClawError
from claw.model import machine
from claw.model.files import load_model, make_readable, merged
from claw.model.loading import load_template, save_tokenizer
from claw.model.quantization import round_like_quantized
from claw.results.console import say
from claw.results.files import atomic_write, fresh_folder
from claw.results.folder import RunFolder
from claw.services.http.access import remote_urls


def export(run_dir: Path, settings: ExportConfig) -> None:
    folder = RunFolder(run_dir)
    config = reopened(folder.config(), {}, settings.trust, sections=("model", "hardware"))
    step = folder.find_checkpoint(settings.checkpoint)
    machine.tune_process(config.hardware)
    (_fetch if config.hardware.hosted else _merge)(folder, config, step, settings)


def _fetch(folder: RunFolder, config: Config, step: int, settings: ExportConfig) -> None:
    from claw.tinker.download import download_adapter  # its SDK is an extra

    if "hardware.url" in remote_urls(folder.config()) and not settings.trust:
        raise ClawError(f"This would send your key to {config.hardware.url}. If you trust it, add trust=true.")
    target = fresh_folder(settings.to or folder.path / f"adapter-step-{step}")
    with atomic_write(target) as draft:
        download_adapter(config, folder.checkpoints.weights(step), draft)
        make_readable(draft)
    say(f"The adapter of step {step} is in {target}")
    say(f"To use it on your own hardware: model.path={shlex.quote(str(target))}")


def _merge(folder: RunFolder, config: Config, step: int, settings: ExportConfig) -> None:
    target = fresh_folder(settings.to or folder.path / f"model-step-{step}")
    starts = Starts.of_model(folder, config)
    with starts.held():
        starts.check(with_weights=config.model.tuning is Tuning.lora)
        template, weights = load_template(config.model), folder.checkpoints.weights(step)
        if config.model.tuning is Tuning.full:
            model = load_model(str(weights), torch.float32)
        else:
            model = load_model(config.model.path, torch.float32)
            if config.model.quantization is Quantization.nf4:  # the adapter was trained on the rounded weights
                round_like_quantized(model, getattr(torch, config.hardware.dtype))
            model = merged(model, weights)
    with atomic_write(target) as draft:
        model.to(getattr(torch, settings.dtype)).save_pretrained(draft)
        save_tokenizer(template, draft)
        make_readable(draft)
    say(f"Step {step} is merged into {target}")
    # Only a model that claw can show pictures to is exported with its image processor.
    text_only = " --language-model-only" * (hasattr(model.config, "vision_config") and not template.vision)
    say(f"To serve it: vllm serve {shlex.quote(str(target))} --dtype {settings.dtype}{text_only}")

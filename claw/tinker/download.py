"""Fetches a checkpoint from Tinker as a PEFT adapter."""

import json
import tarfile
import tempfile
from pathlib import Path

import httpx
from safetensors import safe_open

from claw.config.schema import Config
from claw.errors import ClawError, first_line
from claw.model.paths import ADAPTER_CONFIG, ADAPTER_WEIGHTS, adapter_settings
from claw.results.spending import Spending
from claw.tinker.service import TinkerService
from claw.tinker.weights import stored_paths

TIMEOUT_S = 120  # without a byte


def download_adapter(config: Config, checkpoint: Path, target: Path) -> None:
    url = TinkerService(config.hardware.url, Spending()).archive_url(stored_paths(checkpoint)["sampler"])
    try:
        with tempfile.TemporaryFile() as archive:
            with httpx.stream("GET", url, timeout=TIMEOUT_S, follow_redirects=True) as response:
                archive.writelines(response.raise_for_status().iter_bytes())
            archive.seek(0)
            with tarfile.open(fileobj=archive) as files:
                files.extractall(target, filter="data")
    except (httpx.HTTPError, tarfile.TarError) as error:
        problem = first_line(error).partition(" for url")[0]  # the URL is signed
        raise ClawError(f"The adapter's download failed ({problem}). Try again.") from None
    # A server may name neither, and PEFT would then load only its default layers.
    with safe_open(target / ADAPTER_WEIGHTS[0], "pt") as weights:
        layers = sorted({name.partition(".lora_")[0].rpartition(".")[2] for name in weights.keys()})  # noqa: SIM118
    named = {"base_model_name_or_path": config.model.path, "target_modules": layers, "task_type": "CAUSAL_LM"}
    (target / ADAPTER_CONFIG).write_text(json.dumps(adapter_settings(target) | named, indent=2))

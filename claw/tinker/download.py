"""Fetches a checkpoint from Tinker as a PEFT adapter."""

import json
import tarfile
from pathlib import Path, PurePosixPath

import httpx
from safetensors import safe_open

from claw.config.schema import Config
from claw.errors import ClawError, first_line
from claw.model.paths import ADAPTER_CONFIG, ADAPTER_WEIGHTS, adapter_settings
from claw.results.spending import Spending
from claw.tinker.service import ARCHIVE, TinkerService
from claw.tinker.weights import stored_path

TIMEOUT_S = 120  # without a byte


def download_adapter(config: Config, checkpoint: Path, target: Path) -> None:
    service = TinkerService(config.hardware.url, Spending())
    fetch_files(service.download_urls(service.restored_learner(stored_path(checkpoint))), target)
    # A server may name neither, and PEFT would then load only its default layers.
    with safe_open(target / ADAPTER_WEIGHTS[0], "pt") as weights:
        layers = sorted({name.partition(".lora_")[0].rpartition(".")[2] for name in weights.keys()})  # noqa: SIM118
    named = {"base_model_name_or_path": config.model.path, "target_modules": layers, "task_type": "CAUSAL_LM"}
    (target / ADAPTER_CONFIG).write_text(json.dumps(adapter_settings(target) | named, indent=2))


def fetch_files(urls: dict[str, str], target: Path) -> None:
    target.mkdir()
    try:
        for name, url in urls.items():
            path = target / PurePosixPath(name).name  # the server does not choose where a file goes
            with (
                httpx.stream("GET", url, timeout=TIMEOUT_S, follow_redirects=True) as response,
                path.open("wb") as file,
            ):
                file.writelines(response.raise_for_status().iter_bytes())
        if ARCHIVE in urls:
            with tarfile.open(target / ARCHIVE) as files:
                files.extractall(target, filter="data")
            (target / ARCHIVE).unlink()
    except (httpx.HTTPError, tarfile.TarError) as error:
        problem = first_line(error).partition(" for url")[0]  # the URL is signed
        raise ClawError(f"The adapter's download failed ({problem}). Try again.") from None
    if not (target / ADAPTER_WEIGHTS[0]).is_file():
        raise ClawError(
            f"Tinker sent no {ADAPTER_WEIGHTS[0]}, only {', '.join(urls)[:200]}. Fetch it with its own SDK."
        )

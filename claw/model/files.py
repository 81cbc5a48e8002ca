"""Models on disk and on the hub. None of their own code is ever run."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from claw.errors import ClawError, first_line

CACHED_WORDS = 256  # by the tokenizer, in each of a server's threads. Its own 10,000 take 5 MB a thread


def load_model(path: str, dtype: torch.dtype) -> Any:
    with loading(path):
        return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype, trust_remote_code=False)


def load_architecture(path: str) -> Any:
    with loading(path):
        return transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)


def load_tokenizer(path: str) -> Any:
    with loading(path):
        tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    with suppress(AttributeError):  # only some kinds have one
        tokenizer.backend_tokenizer.model._resize_cache(CACHED_WORDS)
    return tokenizer


def adapter_size(folder: Path) -> tuple[int, int]:
    """Its rank and its alpha."""
    try:
        settings = json.loads((folder / "adapter_config.json").read_bytes())
        return settings["r"], settings["lora_alpha"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ClawError(f"{folder} holds no adapter. Give a run's adapter/ folder.") from error


def open_up(folder: Path) -> None:
    """safetensors ignores the umask, so a server under another user could not read the weights."""
    for weights in folder.glob("*.safetensors"):
        shutil.copymode(next(folder.glob("*config.json")), weights)


def require_folder(path: str) -> None:
    """Where it cannot be a name on the hub."""
    if (path.startswith(("/", ".", "~")) or path.count("/") > 1) and not Path(path).is_dir():
        raise ClawError(f"There is no folder {path}. Give a model's name on the Hugging Face hub or its folder.")


@contextmanager
def loading(path: str) -> Iterator[None]:
    require_folder(path)
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError, UnpicklingError, SafetensorError) as error:
        raise ClawError(
            f"Cannot load the model '{path}'. Give its name on the Hugging Face hub or its "
            f"folder; a private or gated one needs `hf auth login`. ({first_line(error)[:160]})"
        ) from error

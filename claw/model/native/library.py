"""Compiles the kernels for this processor, keeps the result, and calls them."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from claw.errors import first_line

log = logging.getLogger(__name__)

SOURCES = sorted(path for path in Path(__file__).parent.iterdir() if path.suffix in (".cpp", ".h"))
FLAGS = ("-std=gnu++17", "-O2", "-fopenmp", "-fno-trapping-math", "-fno-math-errno", "-shared", "-fPIC")
ONLY_IN_FP32 = ("frozen.cpp", "layer.cpp")
NUMBERS = {torch.float32: "float", torch.bfloat16: "BFloat16"}


@cache
def processor() -> dict[str, Any]:
    return dict(torch.cpu.get_capabilities())


def serves(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype in NUMBERS and load(dtype) is not None


def call(name: str, dtype: torch.dtype, *arguments: Any) -> None:
    """A tensor goes as its address alone, so the caller answers for its type, shape and strides."""
    getattr(load(dtype), name)(torch.get_num_threads(), *map(_as_c, arguments))


def _as_c(value: Any) -> Any:
    if isinstance(value, int):
        return ctypes.c_int64(value)
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    return ctypes.c_float(value) if isinstance(value, float) else value


@cache
def load(dtype: torch.dtype) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(str(_compiled(dtype)))
    except (OSError, subprocess.CalledProcessError) as error:
        said = (line for line in getattr(error, "stderr", "").splitlines() if "error" in line)
        problem = next(said, first_line(error) if isinstance(error, OSError) else "the compiler failed")
        needs = f"They need g++ with OpenMP, or another compiler in CXX, and to write to {_folder()}."
        log.warning("Steps will be slower, as claw's CPU kernels cannot be built (%s). %s", problem, needs)
        return None


def target_flags() -> list[str]:
    return ["-march=native", *(["-mprefer-vector-width=512"] if processor().get("avx512_f") else [])]


def _folder() -> Path:
    return Path(torch.hub.get_dir(), "claw")


def _compiled(dtype: torch.dtype) -> Path:
    command = [*shlex.split(os.getenv("CXX") or "g++"), *FLAGS, *target_flags(), f"-DNUMBER={NUMBERS[dtype]}"]
    # Different machines may share a home folder.
    identity = repr((command, processor(), platform.libc_ver(), [source.read_bytes() for source in SOURCES]))
    file = _folder() / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.so"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=file.parent) as folder:  # several processes may compile at once
            left_out, draft = ONLY_IN_FP32 * (dtype != torch.float32), Path(folder, file.name)
            units = [source for source in SOURCES if source.suffix == ".cpp" and source.name not in left_out]
            subprocess.run(
                [*command, *units, "-o", draft], check=True, capture_output=True, text=True, errors="replace"
            )
            draft.replace(file)
    return file

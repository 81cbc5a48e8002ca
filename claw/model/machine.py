"""Checks the hardware, and tunes torch and the process for it."""

import ctypes
import math
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from claw.config.schema import Dtype, HardwareConfig
from claw.errors import ClawError

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = 1, -1, -4, -8  # from glibc's malloc.h
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# Each shape has a kernel of about 0.5 MB, and both caches would keep 1,024. The second is torch's, in every thread.
KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": 256, "LRU_CACHE_CAPACITY": 16}


def describe(hardware: HardwareConfig) -> dict[str, Any]:
    """Checks that the hardware is there, and describes it for the run's summary."""
    if not re.fullmatch(r"cpu|cuda" if hardware.learners != 0 else r"cpu|cuda(:\d+)?", hardware.device):
        kinds = "cpu, cuda or, without ranks, cuda:N"
        raise ClawError(f"Bad value for hardware.device: it must be {kinds}, not {hardware.device}.")
    on_gpu = hardware.device != "cpu" and hardware.on_this_machine
    if on_gpu and not torch.cuda.is_available():
        raise ClawError(f"hardware={hardware.name} needs a CUDA GPU, and torch finds none here. Use hardware=cpu.")
    if on_gpu and hardware.dtype == Dtype.bfloat16 and torch.cuda.get_device_capability(hardware.device) < (8, 0):
        raise ClawError("This GPU is too old for bfloat16. Add engine=transformers hardware.dtype=float32.")
    device = torch.cuda.get_device_name(hardware.device) if on_gpu else f"{platform.machine()} CPU"
    return {
        "name": hardware.name,
        "device": "a service" if hardware.hosted else device,
        "dtype": str(hardware.dtype),
        "threads": hardware.threads or torch.get_num_threads(),
        "cores": os.cpu_count(),
        "system": platform.system(),
    }


def memory_bytes(hardware: HardwareConfig) -> float | None:
    """Returns one device's memory. For a remote device, that is hardware.memory_gb or None."""
    if hardware.on_this_machine:
        if hardware.device != "cpu":
            return torch.cuda.get_device_properties(hardware.device).total_memory
        with suppress(AttributeError, ValueError, OSError):
            return min(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), _container_bytes())
    return hardware.memory_gb and hardware.memory_gb * 2**30


def _container_bytes() -> float:
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else "max"
    return math.inf if limit == "max" else int(limit)


@contextmanager
def torch_settings(hardware: HardwareConfig) -> Iterator[None]:
    """Sets torch's global threads and attention backend, and restores them afterwards."""
    threads, cudnn = torch.get_num_threads(), torch.backends.cuda.cudnn_sdp_enabled()
    torch.set_num_threads(hardware.threads or threads)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and a tree's blocks all differ
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cuda.enable_cudnn_sdp(cudnn)


def tune_process(hardware: HardwareConfig) -> None:
    """Quiets transformers, and tunes oneDNN and malloc. This cannot be undone, so it is for claw's own commands."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name, kernels in KERNEL_CACHES.items():
        os.environ.setdefault(name, str(kernels))
    # glibc hands each large tensor back to the system, so that every step would fault its pages in again.
    if hardware.device == "cpu" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(M_MXFAST, 0)  # or small blocks between freed tensors keep them from joining up
        libc.mallopt(M_ARENA_MAX, 1)  # or each thread that samples would keep a heap of its own

"""Checks the hardware, and sets torch up for it."""

import ctypes
import os
import platform
import re
from contextlib import suppress
from typing import Any

import torch

from claw.config.schema import Dtype, HardwareConfig
from claw.errors import ClawError

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = 1, -1, -4, -8  # from glibc's malloc.h


def prepare(hardware: HardwareConfig) -> dict[str, Any]:
    """Gives a description of the machine, for the record."""
    if not re.fullmatch(r"cpu|cuda" if hardware.learners != 0 else r"cpu|cuda(:\d+)?", hardware.device):
        kinds = "cpu, cuda or, without ranks, cuda:N"
        raise ClawError(f"Bad value for hardware.device: it must be {kinds}, not {hardware.device}.")
    on_gpu = hardware.device != "cpu" and hardware.on_this_machine
    if on_gpu and not torch.cuda.is_available():
        raise ClawError(f"hardware={hardware.name} needs a CUDA GPU, and torch finds none here. Use hardware=cpu.")
    if on_gpu and hardware.dtype == Dtype.bfloat16 and torch.cuda.get_device_capability(hardware.device) < (8, 0):
        raise ClawError("This GPU is too old for bfloat16. Add engine=transformers hardware.dtype=float32.")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and a tree's blocks all differ
    if hardware.device == "cpu":
        _keep_freed_memory()
    if hardware.threads:
        torch.set_num_threads(hardware.threads)
    return {
        "name": hardware.name,
        "device": torch.cuda.get_device_name(hardware.device) if on_gpu else f"{platform.machine()} CPU",
        "dtype": str(hardware.dtype),
        "threads": torch.get_num_threads(),
        "cores": os.cpu_count(),
        "system": platform.system(),
    }


def memory_bytes(hardware: HardwareConfig) -> float | None:
    """Of one device. Where that cannot be seen from here, it is what the user says, or unknown."""
    if hardware.on_this_machine:
        if hardware.device != "cpu":
            return torch.cuda.get_device_properties(hardware.device).total_memory
        with suppress(AttributeError, ValueError, OSError):
            return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return hardware.memory_gb and hardware.memory_gb * 2**30


def _keep_freed_memory() -> None:
    """glibc hands each large tensor back to the system, so that every step would fault its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(M_MXFAST, 0)  # or crumbs between freed tensors keep them from joining up
        libc.mallopt(M_ARENA_MAX, 1)  # or each thread that samples would keep a heap of its own

"""Checks the hardware, and sets torch up for it."""

import ctypes
import os
import platform
from typing import Any

import torch

from claw.config.schema import HardwareConfig
from claw.errors import ClawError

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = 1, -1, -4, -8  # from glibc's malloc.h


def prepare(hardware: HardwareConfig) -> dict[str, Any]:
    """Gives a description of the machine, for the record."""
    kind = hardware.device.partition(":")[0]
    if kind not in ("cpu", "cuda"):
        raise ClawError(f"Bad value for hardware.device: it must be cpu, cuda or cuda:N, not {hardware.device}.")
    if kind == "cuda" and not torch.cuda.is_available():
        raise ClawError(f"hardware={hardware.name} needs a CUDA GPU, and torch finds none here. Use hardware=cpu.")
    if kind == "cpu":
        _keep_freed_memory()
    if hardware.threads:
        torch.set_num_threads(hardware.threads)
    return {
        "name": hardware.name,
        "device": torch.cuda.get_device_name(hardware.device) if kind == "cuda" else f"{platform.machine()} CPU",
        "dtype": str(hardware.dtype),
        "threads": torch.get_num_threads(),
        "cores": os.cpu_count(),
        "system": platform.system(),
    }


def _keep_freed_memory() -> None:
    """glibc hands each large tensor back to the system, so that every step would fault its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(M_MXFAST, 0)  # or crumbs between freed tensors keep them from joining up
        libc.mallopt(M_ARENA_MAX, 1)  # or each thread that samples would keep a heap of its own

"""Checks the hardware, and sets torch up for it."""

import os
import platform
from typing import Any

import torch

from claw.config.schema import HardwareConfig
from claw.errors import ClawError


def prepare(hardware: HardwareConfig) -> dict[str, Any]:
    """Gives a description of the machine, for the record."""
    kind = hardware.device.partition(":")[0]
    if kind not in ("cpu", "cuda"):
        raise ClawError(f"Bad value for hardware.device: it must be cpu, cuda or cuda:N, not {hardware.device}.")
    if kind == "cuda" and not torch.cuda.is_available():
        raise ClawError(f"hardware={hardware.name} needs a CUDA GPU, and torch finds none here. Use hardware=cpu.")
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

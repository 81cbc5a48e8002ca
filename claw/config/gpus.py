"""Which GPUs this process can see."""

import os
import shutil


def has_gpu() -> bool:
    if shutil.which("nvidia-smi") is None:  # spares importing torch
        return False
    import torch

    return torch.cuda.is_available()


def visible_gpus() -> list[str]:
    if not has_gpu():
        return []
    import torch

    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",") if listed else [str(index) for index in range(torch.cuda.device_count())]

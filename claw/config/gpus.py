"""Which GPUs this process can see, and what its processor can do."""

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


def has_fast_bf16() -> bool:
    """Other processors emulate it, which is far slower than float32."""
    import torch

    return has_gpu() or bool(torch.cpu.get_capabilities().get("avx512_bf16"))

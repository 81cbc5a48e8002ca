"""Calls between the run and its ranks: tensors and plain values, which are read without running any code."""

import io
from typing import Any

import torch

from claw.learn.batch import Batch, LossStats, Sample
from claw.records import Completion

RECORDS: list[Any] = [Completion, Sample, LossStats, Batch]


def pack(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def unpack(data: bytes) -> Any:
    torch.serialization.add_safe_globals(RECORDS)
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)

"""Alters a copy of the weights, for the two versions that are not the learner's own.

`TRIAL` is scrambled, so an engine that really uses it gives other answers. `EXPLORER` has a faded adapter. Imitation
soon makes a model write only what it has been taught, and this one still tries what the base model knew.
"""

import math
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from claw.engines.engine import EXPLORER, TRIAL
from claw.model.loading.files import make_readable
from claw.model.network import Network
from claw.model.weights.lora import Adapter

GAIN = 4.0  # of each matrix, so that even an adapter with a small alpha outweighs its layer
PERIOD = 65_537  # the noise repeats, since drawing billions of numbers takes minutes. A prime makes rows differ
EXPLORER_STRENGTH = 0.4  # of the adapter


def alter_snapshot(version: int, network: Network, adapter: Adapter) -> None:
    """Takes what `Network.snapshot` returned: a copy of an adapter, or else a copy of a whole model."""
    if version == TRIAL:
        _scramble(chain(*adapter.matrices.values()) if adapter.matrices else network.model.parameters())
    if version == EXPLORER:
        _fade(up for _, up in adapter.matrices.values())


def alter_folder(version: int, folder: Path) -> None:
    """Takes what `Weights.save_weights` wrote."""
    if version not in (TRIAL, EXPLORER):
        return
    for file in list(folder.glob("*.safetensors")):
        weights = load_file(file)
        if version == TRIAL:
            _scramble(weights.values())
        else:
            _fade(matrix for name, matrix in weights.items() if ".lora_B." in name)
        draft = file.with_suffix(".partial")  # since `weights` may map the old file
        save_file(weights, draft, {"format": "pt"})
        draft.replace(file)
    make_readable(folder)


@torch.no_grad()
def _fade(matrices: Iterable[Tensor]) -> None:
    for matrix in matrices:
        matrix.mul_(EXPLORER_STRENGTH)


@torch.no_grad()
def _scramble(weights: Iterable[Tensor]) -> None:
    noise = torch.randn(PERIOD, generator=torch.Generator().manual_seed(0))
    for matrix in weights:
        if matrix.dim() != 2 or not matrix.is_floating_point():
            continue
        scaled = (noise * GAIN / math.sqrt(matrix.shape[1])).to(matrix)
        matrix.copy_(scaled.repeat(math.ceil(matrix.numel() / PERIOD))[: matrix.numel()].view(matrix.shape))

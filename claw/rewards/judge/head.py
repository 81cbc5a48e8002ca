"""A logistic regression on a small judge's last state. It belongs to the model and the prompt that it was fitted to."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from claw.errors import ClawError

log = logging.getLogger(__name__)


@dataclass
class FittedHead:
    weight: Tensor
    bias: Tensor

    def probabilities(self, state: Tensor) -> list[float]:
        return torch.nn.functional.linear(state.float().cpu(), self.weight, self.bias).softmax(0).tolist()


def load_head(given: str | None, default: Path, identity: dict[str, str]) -> FittedHead | None:
    """Returns None if no head is given, and the default was fitted to something else."""
    path = given or default
    try:
        with safe_open(path, "pt") as file:
            fitted_to, head = file.metadata() or {}, FittedHead(file.get_tensor("weight"), file.get_tensor("bias"))
    except (OSError, SafetensorError) as error:
        raise ClawError(f"Cannot read the head {path}. Make one with scripts/check-judge fit.") from error
    if fitted_to == identity:
        return head
    if given:
        raise ClawError(f"{path} was fitted to another model or prompt. Fit it anew with scripts/check-judge fit.")
    if fitted_to["model"] == identity["model"]:
        log.warning("With a changed prompt, the judge is less accurate. Run scripts/check-judge fit.")
    return None

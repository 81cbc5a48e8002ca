"""claw trains language-model agents from what happened next."""

import importlib
from typing import TYPE_CHECKING, Any

from claw.errors import ClawError

if TYPE_CHECKING:
    from claw.api import Run, train

__all__ = ["ClawError", "Run", "train"]


def __getattr__(name: str) -> Any:
    """On first use, so that environments and agent programs start without Hydra."""
    if name not in __all__:
        raise AttributeError(f"module 'claw' has no attribute {name!r}")
    return getattr(importlib.import_module("claw.api"), name)

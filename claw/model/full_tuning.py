"""`model.tuning=full`: all weights are trained, so the base model and each published version are copies."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from claw.errors import ClawError, first_line
from claw.model.files import load_model, make_readable
from claw.model.lora import Adapter
from claw.model.network import Network
from claw.model.runner import ModelRunner

StateDict = Mapping[str, Tensor]


class FullyTunedNetwork(Network):
    folder_name = "model"

    def __init__(
        self, model: Any, runner: ModelRunner, context_tokens: int, frozen: Callable[[StateDict | None], Network]
    ):
        super().__init__(model, runner, context_tokens)
        self._frozen = frozen

    @cached_property
    def base(self) -> Network:
        return self._frozen(None)

    def snapshot(self) -> tuple[Network, Adapter]:
        return self._frozen(self.model.state_dict()), {}

    def save_weights(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        make_readable(folder)

    def load_weights(self, folder: Path) -> None:
        try:
            self.model.load_state_dict(load_model(str(folder), self.dtype).state_dict())
        except RuntimeError as error:
            raise ClawError(f"The weights in {folder} are another model's: {first_line(error)}") from error

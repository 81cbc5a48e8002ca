"""Gradients and the optimiser step, on one device: in the run's own process, or as one of several ranks."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, Protocol

import torch

from claw.config.method import REHEARSAL
from claw.config.schema import Config, MethodConfig, TrainConfig
from claw.errors import ClawError
from claw.learn.batch import Batch, LossStats
from claw.learn.loss_inputs import backward_in_parts
from claw.learn.master_weights import MasterWeights, Result, gather, shard_like
from claw.learn.optimizers import make_optimizer
from claw.learn.teacher import Teacher
from claw.model.loading import Place, load_network
from claw.model.network import Network, Weights

log = logging.getLogger(__name__)

LAST_RESORT_CHUNK = 16  # tokens


class Trainer(Protocol):
    """Owns the weights and the optimiser, wherever they are."""

    teacher_context: int

    @property
    def weights(self) -> Weights: ...

    def backward(self, batch: Batch) -> LossStats:
        """Computes the teacher's targets and the loss, and accumulates its gradient."""

    def step(self, rate: float) -> float:
        """Returns the gradient's norm, and applies the gradient if that is finite."""

    def save(self, folder: Path) -> None:
        """Writes the weights and the optimiser's state, in one form however many ranks there are."""

    def load(self, folder: Path) -> None: ...


class LocalTrainer:
    """Trains a model in this process."""

    def __init__(
        self,
        network: Network,
        method: MethodConfig,
        train: TrainConfig,
        teacher: Network | None = None,
        masters: Callable[[list[torch.nn.Parameter]], MasterWeights] = MasterWeights,
    ) -> None:
        self.weights, self._method, self._train = network, method, train
        # In full tuning the base is a second model in memory, so it is only loaded if it is read.
        self._base = Teacher(network.base if method.reads_base else network)
        self._teacher = Teacher(teacher or self._base.network)
        self.teacher_context = self._teacher.network.context_tokens
        self._masters = masters(network.trainable())
        self._optimizer = make_optimizer(self._masters.parameters, train, network.hidden_matrices())

    def backward(self, batch: Batch) -> LossStats:
        """A rank may get an empty batch, and the others still need its shards."""
        method, teacher = (REHEARSAL, self._base) if batch.rehearsal else (self._method, self._teacher)
        compute = partial(backward_in_parts, self.weights, batch, method, teacher, self._base)
        return self._within_memory(compute if batch.samples else LossStats)

    def step(self, rate: float) -> float:
        self._masters.collect_gradients()
        parameters = self._masters.parameters
        norm = gather(torch.nn.utils.clip_grad_norm_(parameters, self._train.max_grad_norm, foreach=True)).item()
        if math.isfinite(norm):
            self._optimizer.param_groups[0]["lr"] = rate
            self._optimizer.step()
            self._masters.copy_to_model()
        self._optimizer.zero_grad()
        return norm

    def save(self, folder: Path) -> None:
        self.weights.save_weights(folder / self.weights.folder_name)
        torch.save(self.state_dict(), folder / "learner.pt")

    def load(self, folder: Path) -> None:
        self.weights.load_weights(folder / self.weights.folder_name)
        masters = self._masters
        try:  # the ranks on a machine share one mapping of the file, and each copies only what it keeps
            stored = torch.load(folder / "learner.pt", map_location="cpu", weights_only=True, mmap=masters.sharded)
        except UnpicklingError as error:
            raise ClawError(f"{folder / 'learner.pt'} holds more than tensors, so it is not loaded.") from error
        masters.load_state_dict(stored["masters"])
        moments = {
            index: {k: shard_like(masters.parameters[index], v) if v.dim() else v.clone() for k, v in some.items()}
            for index, some in stored["optimizer"].items()
        }
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
        self._teacher.load_state_dict(deepcopy(stored["teacher"]))
        self._base.load_state_dict(deepcopy(stored["base"]))

    def state_dict(self) -> dict[str, Any]:
        moments, to_store = self._optimizer.state_dict()["state"], self._masters.to_store
        return {
            "optimizer": {index: {k: to_store(v) for k, v in moments[index].items()} for index in sorted(moments)},
            "masters": self._masters.state_dict(),
            "teacher": self._teacher.state_dict(),
            "base": self._base.state_dict(),
        }

    def _within_memory(self, compute: Callable[[], Result]) -> Result:
        """After running out of memory, starts again with micro-batches of half the size, and keeps that size."""
        while True:
            with suppress(torch.OutOfMemoryError):  # its traceback holds the activations until this block is left
                return self._masters.run(compute)
            if (halved := self.weights.runner.chunk_tokens // 2) < LAST_RESORT_CHUNK:
                remedy = "Lower model.context_tokens or engine.gpu_memory_share, or choose a smaller model."
                raise ClawError(f"The learner is out of memory, even in the smallest micro-batches. {remedy}")
            log.warning("The learner ran out of memory, and goes on with hardware.micro_batch_tokens=%d.", halved)
            for network in (self.weights, self._teacher.network, self._base.network):
                network.runner.chunk_tokens = network.runner.chunk_tokens and halved
            self._masters.drop_gradients()
            torch.cuda.empty_cache()


def load_teacher(config: Config, place: Place | None = None) -> Network | None:
    """Returns None if the teacher is the policy's own base model."""
    path = config.method.other_teacher
    return load_network(replace(config.model, path=path), config.hardware, None, place) if path else None

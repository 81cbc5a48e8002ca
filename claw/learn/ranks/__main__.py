"""One rank, behind HTTP: `python -m claw.learn.ranks HOST PORT`. A run starts it, and is the only one with its key."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as distributed
from flask import Flask, abort, request
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from claw.config.compose import from_plain
from claw.config.serving import Limits
from claw.errors import ClawError
from claw.learn.batch import Batch, LossStats
from claw.learn.ranks.shards import ShardedMasterWeights
from claw.learn.ranks.wire import pack, unpack
from claw.learn.trainer import LocalTrainer, load_teacher
from claw.model import machine
from claw.model.loading import load_network
from claw.results.console import show_logs
from claw.seeds import derive_seed
from claw.services.child import listen
from claw.services.http.apps import json_app
from claw.services.http.server import Server

LIMITS = Limits(body_bytes=2**40, requests=1)  # a body may be a whole model's optimiser state
MEETING_TIMEOUT = timedelta(minutes=30)


class Rank:
    """The run calls the same method on all ranks at once. Where all would answer alike, only the first does."""

    def __init__(self, host: str) -> None:
        self._host, self._store = host, None

    def convene(self) -> int:
        """For the first rank. Gives the port at which the others meet it."""
        listener = listen(self._host, 0, "the ranks' port")
        port = listener.getsockname()[1]
        self._store = distributed.TCPStore(  # type: ignore[assignment]
            self._host, port, None, True, MEETING_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return port

    def join(self, settings: dict[str, Any], rank: int, ranks: int, host: str, port: int) -> int:
        config, self._first = from_plain(settings), rank == 0
        machine.prepare(config.hardware)
        device = config.hardware.device
        store = self._store or distributed.TCPStore(host, port, timeout=MEETING_TIMEOUT)
        backend = "gloo" if device == "cpu" else "nccl"
        distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=MEETING_TIMEOUT)
        network = load_network(config.model, config.hardware, derive_seed(config.seed, "adapter"))
        shards = partial(ShardedMasterWeights, mesh=init_device_mesh(device, (ranks,)))
        self._trainer = LocalTrainer(network, config.method, config.train, load_teacher(config), shards)
        return self._trainer.teacher_context

    def backward(self, work: Batch) -> LossStats:
        return self._trainer.backward(work)

    def step(self, rate: float) -> tuple[float, list[Tensor]]:
        return self._trainer.step(rate), [one.detach() for one in self._trainer.network.trainable() if self._first]

    def state_dict(self) -> dict[str, Any] | None:
        state = self._trainer.state_dict()
        return state if self._first else None

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self._trainer.load_state_dict(stored)


def create_app(rank: Rank) -> Flask:
    app = json_app(__name__, LIMITS)
    thread = ThreadPoolExecutor(1)  # torch's settings are a thread's
    app.get("/health")(lambda: {"status": "ok"})

    @app.post("/<any(convene, join, backward, step, state_dict, load_state_dict):method>")
    def call(method: str) -> bytes:
        try:
            return pack(thread.submit(getattr(rank, method), *unpack(request.get_data())).result())
        except ClawError as error:
            abort(400, str(error))

    return app


if __name__ == "__main__":
    show_logs()
    with closing(Server(sys.argv[1], int(sys.argv[2]), "the rank's port")) as server:
        server.start(create_app(Rank(sys.argv[1])), LIMITS.requests).join()

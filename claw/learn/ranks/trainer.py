"""The run's side: it deals a step out to the ranks, and takes the new weights into its own copy of the model."""

import sys
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import repeat
from typing import Any

import torch

from claw.config.compose import to_plain
from claw.config.schema import Config
from claw.learn.batch import Batch, LossStats
from claw.learn.ranks.wire import pack, unpack
from claw.model.network import Network
from claw.model.tree import balance
from claw.services.placement import HOST, PORT, PYTHON, Launch, Placement
from claw.services.service import LostError, ManagedServer, Service

START_TIMEOUT_S, CALL_TIMEOUT_S = 600, 6 * 3600
LOOK_EVERY_S = 5

Arguments = tuple[Any, ...]


class RankLostError(LostError):
    """Its part of the optimiser went with it, so the run must go back to its last checkpoint."""


class RankTrainer:
    def __init__(self, config: Config, network: Network, placement: Placement) -> None:
        self._network, count = network, config.hardware.learners or 1
        self._threads, self._ranks = ThreadPoolExecutor(count), list[Service]()
        threads = config.hardware.threads or max(1, torch.get_num_threads() // count)
        settings = to_plain(replace(config, hardware=replace(config.hardware, threads=threads)))
        with ExitStack() as stack:
            stack.callback(self._threads.shutdown, wait=False)
            for number in range(count):
                own = ManagedServer(placement, _launch(config, number), START_TIMEOUT_S)
                service = Service(f"Learner rank {number}", own, CALL_TIMEOUT_S, "hardware")
                self._ranks.append(stack.enter_context(closing(service)))
            (port,) = self._call("convene", (), [rank.ready() for rank in self._ranks][:1])
            host = self._ranks[0].process and self._ranks[0].process.host
            self.teacher_context = self._call("join", [(settings, n, count, host, port) for n in range(count)])[0]
            self._stack = stack.pop_all()

    def backward(self, work: Batch) -> LossStats:
        shares = balance([one.prompt_ids + one.completion.ids for one in work.samples], len(self._ranks))
        works = [(replace(work, samples=[work.samples[index] for index in share]),) for share in shares]
        tallies: list[LossStats] = self._call("backward", works)
        pulls = {
            i: pull
            for share, one in zip(shares, tallies, strict=True)
            for i, pull in zip(share, one.pulls, strict=True)
        }
        loss, gap, computed = (sum(getattr(one, name) for one in tallies) for name in ("loss", "gap", "computed"))
        return LossStats(loss, gap, computed, [pulls[index] for index in range(len(work.samples))])

    @torch.no_grad()
    def step(self, rate: float) -> float:
        norm, weights = self._call("step", (rate,))[0]
        for own, new in zip(self._network.trainable(), weights, strict=True):
            own.copy_(new)
        return norm

    def state_dict(self) -> dict[str, Any]:
        return self._call("state_dict", ())[0]

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        masters = {index: one.detach() for index, one in enumerate(self._network.trainable())} | stored["masters"]
        self._call("load_state_dict", (stored | {"masters": masters},))

    def close(self) -> None:
        self._stack.close()

    def _call(self, method: str, arguments: Arguments | list[Arguments], ranks: Sequence[Service] = ()) -> list[Any]:
        """A list has each rank's own arguments. The first failure is raised at once: the others may wait for good."""
        bodies = [pack(own) for own in arguments] if isinstance(arguments, list) else repeat(pack(arguments))
        calls = [
            self._threads.submit(lambda rank, body: unpack(rank.post_once(f"/{method}", body).content), *pair)
            for pair in zip(ranks or self._ranks, bodies, strict=False)
        ]
        waiting = set(calls)
        try:
            while waiting:
                done, waiting = wait(waiting, LOOK_EVERY_S, FIRST_EXCEPTION)
                for call in done:
                    call.result()
                for rank in self._ranks if waiting else ():  # a node that vanishes closes no connection
                    if rank.process and not rank.process.running():
                        raise LostError(f"{rank.name} is gone.\n{rank.process.log_tail()}")
        except LostError as error:
            raise RankLostError(str(error)) from error
        return [call.result() for call in calls]


def _launch(config: Config, number: int) -> Launch:
    interface = "lo" if sys.platform == "linux" else "lo0"
    alone = config.hardware.on_this_machine
    environment = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), interface) if alone else {}
    command = PYTHON, "-m", "claw.learn.ranks", HOST, PORT
    return Launch(f"learner-{number}", command, environment, gpus=int(config.hardware.device != "cpu"))

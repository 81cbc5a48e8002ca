"""What a source works with. Each part is made when first asked for, so that cheap mistakes are found first."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from claw.config.checks import instantiate, locate
from claw.config.gpus import visible_gpus
from claw.config.schema import Config, VllmConfig
from claw.model import machine
from claw.model.layout import lay_out
from claw.model.loading import load_network, load_template
from claw.model.network import Network
from claw.model.template import Template
from claw.policy.policy import Policy
from claw.policy.publisher import Publisher
from claw.rewards.scorer import Scorer
from claw.seeds import derive_seed
from claw.services.cluster import Cluster, connected
from claw.services.placement import Placement, ThisMachine

PROBE_TEXT = "Tell me what happens next, please."


class Components:
    def __init__(self, config: Config, stack: ExitStack, open_folder: Callable[[], Path] | None = None) -> None:
        """Without a run folder, it has a temporary one."""
        self.config, self.stack = config, stack
        self.stop_requested: Callable[[], bool] = lambda: False  # a source that can give a step up puts its own here
        self._open_folder = open_folder or (lambda: Path(stack.enter_context(tempfile.TemporaryDirectory())))
        self._scorer: Scorer = instantiate(config.reward, "reward")
        self.reward_reads = self._scorer.reads
        self.hardware: dict[str, Any] = machine.prepare(config.hardware)

    @cached_property
    def template(self) -> Template:
        return load_template(self.config.model)

    @cached_property
    def folder(self) -> Path:
        _ = self.template  # a mistaken model then leaves nothing behind
        return self._open_folder()

    @cached_property
    def placement(self) -> Placement:
        hardware = self.config.hardware
        if hardware.cluster:
            return Cluster(self.folder, self.stack.enter_context(connected(hardware.cluster)))
        return ThisMachine(self.folder, visible_gpus() if hardware.device != "cpu" else [])

    @cached_property
    def laid_out(self) -> Config:
        return lay_out(self.config, self.placement.gpus)

    @cached_property
    def network(self) -> Network:
        """Where ranks learn and vLLM samples, this copy only checks and saves, and leaves the GPUs to them."""
        config, hardware = self.config, self.laid_out.hardware
        if hardware.learners and isinstance(config.engine, VllmConfig):
            hardware = replace(hardware, device="cpu")
        return load_network(config.model, hardware, derive_seed(config.seed, "adapter"))

    @cached_property
    def policy(self) -> Policy:
        engine = locate(self.config.engine._target_)(self.laid_out, self.network, self.placement)
        return Policy(self.stack.enter_context(closing(engine)), self.template, self.network.context_tokens)

    @cached_property
    def publisher(self) -> Publisher:
        return Publisher(self.policy.engine, self.network, self.template.encode(PROBE_TEXT)[:8])

    @cached_property
    def scorer(self) -> Scorer:
        self._scorer.open(self)
        return self.stack.enter_context(closing(self._scorer))

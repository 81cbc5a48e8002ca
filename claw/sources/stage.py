"""What a source works with. Each part is made when first asked for, so that cheap mistakes are found first."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import Any

from claw.config.checks import instantiate, locate
from claw.config.schema import Config
from claw.model import machine
from claw.model.loading import load_network, load_template
from claw.model.network import Network
from claw.model.template import Template
from claw.policy.policy import Policy
from claw.policy.publisher import Publisher
from claw.rewards.scorer import Scorer
from claw.seeds import derive_seed

PROBE_TEXT = "Tell me what happens next, please."


class Stage:
    def __init__(self, config: Config, open_folder: Callable[[], Path], stack: ExitStack) -> None:
        self.config, self.stack, self._open_folder = config, stack, open_folder
        self._scorer: Scorer = instantiate(config.reward, "reward")
        self.hardware: dict[str, Any] = machine.prepare(config.hardware)

    @cached_property
    def template(self) -> Template:
        return load_template(self.config.model)

    @cached_property
    def folder(self) -> Path:
        _ = self.template  # a mistaken model then leaves nothing behind
        return self._open_folder()

    @cached_property
    def network(self) -> Network:
        return load_network(self.config.model, self.config.hardware, derive_seed(self.config.seed, "adapter"))

    @cached_property
    def policy(self) -> Policy:
        engine = locate(self.config.engine._target_)(self.config, self.network, self.folder)
        return Policy(self.stack.enter_context(closing(engine)), self.template, self.network.context_tokens)

    @cached_property
    def publisher(self) -> Publisher:
        return Publisher(self.policy.engine, self.network, self.template.encode(PROBE_TEXT)[:8])

    @cached_property
    def scorer(self) -> Scorer:
        self._scorer.open(self.config, self.policy)
        return self.stack.enter_context(closing(self._scorer))

"""Builds a run's objects from its config, cheapest checks first, and closes them afterwards."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from claw.config.checks import instantiate, locate
from claw.config.compose import to_plain
from claw.config.schema import Config, ModelConfig
from claw.envs import registry
from claw.envs.client import RemoteEnvs
from claw.errors import ClawError
from claw.learn.learner import Learner
from claw.loop import Loop
from claw.model import machine
from claw.model.loading import load_network, load_template
from claw.model.network import Network
from claw.model.template import Template
from claw.policy.policy import Policy
from claw.policy.publisher import Publisher
from claw.seeds import derive_seed
from claw.sources.rollouts import Rollouts
from claw.sources.source import Source
from claw.sources.tasks import Tasks
from claw.tracking.folder import RunFolder
from claw.tracking.tracker import Tracker

log = logging.getLogger(__name__)

PROBE_TEXT = "Tell me what happens next, please."


@dataclass
class Stage:
    """All that playing needs, without the learning."""

    hardware: dict[str, Any]
    template: Template
    network: Network
    source: Source
    publisher: Publisher


def open_stage(config: Config, open_folder: Callable[[], Path], stack: ExitStack, tasks: type[Tasks] = Tasks) -> Stage:
    """The folder is opened only once the config has proved sound, so that a mistake leaves nothing behind."""
    if config.env.url is None:
        registry.check(config.env._target_, config.env.options)
    hardware = machine.prepare(config.hardware)
    template = load_template(config.model)
    if (teacher := _teacher(config)) and load_template(teacher).tokenizer.get_vocab() != template.tokenizer.get_vocab():
        raise ClawError(f"The teacher {teacher.path} has another tokenizer. Choose one from the policy's own family.")
    folder = open_folder()
    envs = stack.enter_context(closing(RemoteEnvs(config.env, folder)))
    split = tasks(envs, config)
    network = load_network(config.model, config.hardware, derive_seed(config.seed, "adapter"))
    engine = stack.enter_context(closing(locate(config.engine._target_)(config, network, folder)))
    source = Rollouts(config, Policy(engine, template, network.context_tokens), envs, split)
    return Stage(hardware, template, network, source, Publisher(engine, network, template.encode(PROBE_TEXT)[:8]))


@contextmanager
def build(config: Config, tasks: type[Tasks] = Tasks, started: float | None = None) -> Iterator[Loop]:
    started = started or time.monotonic()
    scorer, folder, plain = instantiate(config.reward, "reward"), RunFolder(Path(config.run_dir)), to_plain(config)

    def open_folder() -> Path:
        stack.enter_context(folder.claim(plain))
        choices = " ".join(f"{group}={plain[group]['name']}" for group in ("method", "env", "hardware", "engine"))
        log.info("%s model.path=%s\nRun folder: %s", choices, config.model.path, folder.path)
        return folder.path

    with ExitStack() as stack:
        stage = open_stage(config, open_folder, stack, tasks)
        teacher = load_network(model, config.hardware, adapter_seed=None) if (model := _teacher(config)) else None
        learner = Learner(stage.network, stage.template, config.method, config.train, teacher)
        tracker = Tracker(folder, plain, stage.template, stage.hardware, started)
        yield Loop(config, stage.source, scorer, learner, stage.publisher, tracker)


def _teacher(config: Config) -> ModelConfig | None:
    path = config.method.teacher_path
    return replace(config.model, path=path) if path and config.method.opd_weight else None

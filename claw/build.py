"""Builds a run's objects from its config, cheapest checks first, and closes them afterwards."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from claw.config.checks import instantiate, locate
from claw.config.compose import to_plain
from claw.config.schema import Config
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
from claw.sources.tasks import Tasks
from claw.tracking.folder import RunFolder
from claw.tracking.tracker import Tracker

log = logging.getLogger(__name__)

PROBE_TEXT = "Tell me what happens next, please."


@contextmanager
def build(config: Config, make_tasks: type[Tasks] = Tasks, started: float | None = None) -> Iterator[Loop]:
    started = started or time.monotonic()
    registry.check(config.env._target_, config.env.options)
    scorer = instantiate(config.reward, "reward")
    hardware = machine.prepare(config.hardware)
    template = load_template(config.model)
    folder, plain = RunFolder(Path(config.run_dir)), to_plain(config)
    with ExitStack() as stack:
        stack.enter_context(folder.claim(plain))
        envs = stack.enter_context(closing(RemoteEnvs(config.env, folder.path)))
        log.info(
            "method=%s env=%s hardware=%s engine=%s model=%s\nRun folder: %s",
            *(config.method.name, config.env.name, config.hardware.name, config.engine.name, config.model.path),
            folder.path,
        )
        tasks = make_tasks(envs, config)
        network = load_network(config.model, config.hardware, derive_seed(config.seed, "adapter"))
        learner = Learner(network, template, config.method, config.train, _load_teacher(config, template))
        engine = stack.enter_context(closing(locate(config.engine._target_)(config, network, folder.path)))
        source = Rollouts(config, Policy(engine, template, network.context_tokens), envs, tasks)
        publisher = Publisher(engine, network, template.encode(PROBE_TEXT)[:8])
        yield Loop(config, source, scorer, learner, publisher, Tracker(folder, plain, template, hardware, started))


def _load_teacher(config: Config, template: Template) -> Network | None:
    if not (config.method.teacher_path and config.method.opd_weight):
        return None
    model = replace(config.model, path=config.method.teacher_path)
    if load_template(model).tokenizer.get_vocab() != template.tokenizer.get_vocab():
        raise ClawError(f"The teacher {model.path} has another tokenizer. Choose one from the policy's own family.")
    return load_network(model, config.hardware, adapter_seed=None)

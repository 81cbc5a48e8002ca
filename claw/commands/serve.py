"""`claw serve`: answers requests with a checkpoint, as `claw eval` would ask it. It stores and learns nothing."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from claw.commands.evaluation.subjects import find_checkpoint, open_components, publish
from claw.config.commands import ModelServerConfig
from claw.config.device import is_host
from claw.config.method import MethodConfig
from claw.config.schema import Dtype, EmbeddedConfig, RewardConfig
from claw.config.sources import ChatConfig
from claw.endpoint.request import ChatRequest
from claw.endpoint.response import RequestHooks
from claw.endpoint.routes import Endpoint
from claw.endpoint.run_prompt import RunPrompt
from claw.errors import ClawError
from claw.model.loading.load import load_network
from claw.results.console import say
from claw.runtime.http.access import check_address
from claw.runtime.http.server import Server

USED_SECTIONS = "hardware", "engine", "model", "seed", "sampling", "eval"
NO_JUDGE = RewardConfig("claw.rewards.env.EnvScorer")


def serve(path: Path, settings: ModelServerConfig, arguments: list[str]) -> None:
    """Ends with Ctrl-C or SIGTERM, or when the engine fails."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    failures: SimpleQueue[ClawError] = SimpleQueue()
    with serving(path, settings, arguments, failures.put):
        raise failures.get()


@contextmanager
def serving(
    path: Path, settings: ModelServerConfig, arguments: list[str], on_failure: Callable[[ClawError], None]
) -> Iterator[str]:
    """Yields the server's address."""
    check_address(settings.host, "host")
    subject = find_checkpoint(path, settings.checkpoint, arguments, settings.trust, USED_SECTIONS)
    assert subject.folder
    config = subject.config
    prompt = RunPrompt.of(subject.folder)
    # Serving needs no judge and no teacher, so neither is loaded.
    config.reward = NO_JUDGE
    config.method = MethodConfig(config.method.name)
    is_chat = isinstance(config.env, ChatConfig)
    sampling = config.sampling if is_chat else replace(config.sampling, temperature=config.eval.temperature)
    with ExitStack() as stack:
        server = stack.enter_context(closing(Server(settings.host, settings.port, "port")))
        components = open_components(subject, stack)
        engine = components.config.engine
        if isinstance(engine, EmbeddedConfig) and is_host(config.hardware.device):
            # To stay small: no packed copies beside fp32 weights, and a cache of one context.
            packed = components.hardware.dtype != Dtype.float32
            components.network = load_network(config.model, components.hardware, seed=0, packed=packed)
            engine.cache_tokens = engine.cache_tokens or components.network.context_tokens
        publish(subject, components)
        components.publisher.serve(subject.step or 0)
        endpoint = Endpoint(components.policy, sampling, settings.limits, partial(_hooks, prompt), on_failure)
        server.start(endpoint.create_app(__name__), settings.limits.requests)
        stack.callback(server.close)  # before the engine goes
        say(f"{subject.name} of {subject.folder.path} is served at {server.url}/v1")
        yield server.url


def _hooks(prompt: RunPrompt, request: ChatRequest) -> RequestHooks:
    """A request that asks for a tool call or for JSON decides its reply's form for itself."""
    hooks = RequestHooks({}, record=lambda _: None, show=prompt.shown)
    if request.forces_call or request.reply_schema() is not None:
        return hooks
    hooks.prefill, hooks.endings = prompt.prefill, prompt.choices
    last = request.messages[-1]
    if prompt.prefill and last == {"role": "assistant", "content": prompt.prefill.rstrip(" ")}:  # the client sent it
        hooks.show = lambda messages: prompt.shown(messages[:-1])
    return hooks

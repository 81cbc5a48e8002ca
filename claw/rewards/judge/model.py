"""The model that a judge asks: one in this process, or any OpenAI-compatible server."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import count
from operator import itemgetter
from threading import Lock
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from claw.config.device import is_host
from claw.config.schema import Config, EmbeddedConfig, ModelConfig, SamplingConfig, Tuning, VllmConfig, number
from claw.engines.embedded.engine import EmbeddedEngine
from claw.engines.engine import BASE
from claw.engines.policy import Call, Policy
from claw.errors import ClawError
from claw.markup import EFFORTS, well_formed
from claw.model.decoding.pool import Pool
from claw.model.hardware.memory import RewardModel
from claw.model.loading.load import load_network, load_template
from claw.model.network import Network
from claw.records import Failure, Ids, Message
from claw.rewards.scorer import Resources, Scorer
from claw.runtime.calls import CallError, RefusedError, retry
from claw.runtime.http.chat_server import ChatServer
from claw.seeds import derive_seed

KEY_VARIABLE = "CLAW_JUDGE_API_KEY"
CACHE_TOKENS, READ_AT_ONCE = 6144, 8
CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class Reading(StrEnum):
    """How a judge's answer is read."""

    auto = "auto"  # labels for a local model on a CPU, else words
    labels = "labels"  # from its probabilities for a few tokens
    words = "words"  # from what it writes


class Question(NamedTuple):
    """A prompt that the judge answers in text, and how to parse the answer."""

    messages: list[Message]
    read: Callable[[str], Any]  # raises CallError if the text holds no answer
    seed: tuple[object, ...]
    temperatures: tuple[float, float]  # of the first attempt, and of later ones


@dataclass
class JudgeScorer(Scorer):
    """A scorer that asks a language model, in words or by label probabilities."""

    model: str | None = None  # null: SmolLM2-360M on a CPU, the policy's base elsewhere, or the first at `url`
    url: str | None = None  # an OpenAI-compatible server; its key is read from `CLAW_JUDGE_API_KEY`
    reading: Reading = Reading.auto  # how the model is read; `auto` is labels for a local model on a CPU
    max_chars: int = number(4000, at_least=40)  # longest text shown to the judge; both ends are kept
    max_tokens: int = number(1024, at_least=1)  # longest answer in words
    reasoning_effort: str | None = None  # of an answer in words, such as `none` or `low`; null is the model's own
    timeout_s: float = number(120.0, above=0)  # time limit for one answer
    retries: int = number(2, at_least=0)  # further tries for an answer that fails or cannot be read
    parallel: int = number(8, at_least=1)  # questions asked at once

    def __post_init__(self) -> None:
        if self.url and self.reading is Reading.labels:
            raise ValueError("reading=labels needs a local model. Leave reward.url or reward.reading out.")
        if self.reasoning_effort not in (None, *EFFORTS):
            raise ValueError(f"reasoning_effort must be null, or one of {', '.join(EFFORTS)}.")

    def local_models(self, config: Config) -> list[RewardModel]:
        keeps_base = config.model.tuning is Tuning.lora or not isinstance(config.engine, VllmConfig)
        if self.url or (self._path(config) == config.model.path and keeps_base):
            return []
        cache_tokens = 2 * CACHE_TOKENS  # one cache for writing, and one for reading labels
        return [RewardModel(self._path(config), config.hardware.spare.device, cache_tokens)]

    def open(self, resources: Resources) -> None:
        self._model: LocalModel | RemoteModel
        self.label_model: LocalModel | None = None  # None where the judge answers in words
        if self.url:
            self._model = RemoteModel(self.url, self.model, self.timeout_s, self.reasoning_effort)
            return
        config, path = resources.config, self._path(resources.config)
        on_cpu = is_host(config.hardware.device) and not (config.hardware.hosted and path == config.model.path)
        self._model = LocalModel(path, resources, self.timeout_s, self.reasoning_effort)
        if self.reading is Reading.labels or (self.reading is Reading.auto and on_cpu):
            self.label_model = self._model.open_for_labels()

    def ask(self, questions: Iterable[Question]) -> list[Any]:
        """Each question's answer, or the CallError of its last attempt."""
        with ThreadPoolExecutor(self.parallel) as threads:
            return list(threads.map(self._ask, questions))

    def close(self) -> None:
        if isinstance(self._model, RemoteModel):
            self._model.close()

    def _path(self, config: Config) -> str:
        policy_on_cpu = is_host(config.hardware.device) and not config.hardware.hosted
        return self.model or (CPU_MODEL if policy_on_cpu else config.model.path)

    def _ask(self, question: Question) -> Any:
        numbers = count()

        def attempt() -> Any:
            sampling = SamplingConfig(question.temperatures[bool(number := next(numbers))], self.max_tokens)
            return question.read(self._model.ask(question.messages, sampling, derive_seed(*question.seed, number)))

        try:
            return retry(attempt, self.retries)
        except CallError as error:
            return error


class LocalModel:
    """A judge in this process. If it is the policy's base model, it shares the engine with the adapter off."""

    def __init__(self, path: str, resources: Resources, timeout_s: float, effort: str | None = None) -> None:
        self.path, self._timeout_s, config = path, timeout_s, resources.config
        self._load: Callable[[], Network]
        if path == config.model.path and resources.policy.engine.keeps_versions:
            self._policy, self._load = resources.policy, lambda: resources.weights.local().base
        else:
            model = ModelConfig(path)
            network = load_network(model, config.hardware.spare, seed=None)
            engine = EmbeddedEngine(replace(config, engine=EmbeddedConfig(cache_tokens=CACHE_TOKENS)), network)
            self._policy, self._load = Policy(engine, load_template(model), network.context_tokens), network.local
        self.template, self._lock = self._policy.template, Lock()
        with_effort = self.template.with_arguments(self.template.effort_arguments(effort))
        self._policy = replace(self._policy, template=with_effort)

    def open_for_labels(self) -> Self:
        """Only reading labels needs the model in this process."""
        self._network = self._load()
        self._pool = Pool(max(CACHE_TOKENS, self._network.context_tokens))
        self._cache = self._network.runner.new_cache(self._pool, self._network.base_adapter)
        return self

    def ask(self, messages: list[Message], sampling: SamplingConfig, seed: int) -> str:
        call = Call(messages, seed, deadline=time.monotonic() + self._timeout_s)
        try:
            (turn,) = self._policy.reply([call], sampling, BASE)
        except CallError as error:  # the run's own engine has been retried already, and its failure ends the run
            raise ClawError(str(error)) from error
        if isinstance(turn, Failure):
            raise RefusedError(f"{turn.detail} Lower reward.max_chars.")
        return turn.reply

    def states(self, conversations: Iterable[list[Message]], prefill: str = "") -> list[Tensor | None]:
        """Returns the last hidden state of each conversation, or None for one that is too long."""
        prompts = [self.template.prompt(messages, prefill, direct=True).ids for messages in conversations]
        found: dict[Ids, Tensor] = {}
        fitting = deque(ids for ids in prompts if len(ids) < self._network.context_tokens)
        while fitting:
            found |= self._read_some(fitting)
        return list(map(found.get, prompts))

    def _read_some(self, prompts: deque[Ids]) -> dict[Ids, Tensor]:
        """Takes as many of the first prompts as the cache has room for."""
        cache, cursors = self._cache, dict[Ids, Any]()

        def fits(ids: Ids) -> bool:
            return len(cache) + len(ids) - cache.held(ids) <= self._pool.size

        with self._lock:
            if not fits(prompts[0]):
                cache.shrink(0)
            while prompts and len(cursors) < READ_AT_ONCE and fits(prompts[0]):
                ids = prompts.popleft()
                cursors[ids] = cursors[ids] if ids in cursors else cache.add(ids)
            return dict(zip(cursors, cache.states(list(cursors.values())), strict=True))

    @torch.no_grad()
    def probabilities(self, state: Tensor, tokens: Ids) -> list[float]:
        """Renormalised over these tokens."""
        return self._network.logprobs(state[None], 1, tokens)[0].exp().tolist()


class RemoteModel:
    def __init__(self, url: str, name: str | None, timeout_s: float, effort: str | None = None) -> None:
        self._effort = {"reasoning_effort": effort} if effort else {}
        try:
            self._server = ChatServer(url, name, itemgetter(0), KEY_VARIABLE, timeout_s)
        except CallError as error:
            remedy = f"Check reward.url and {KEY_VARIABLE}, or name the model with reward.model."
            raise ClawError(f"The judge at {error} {remedy}") from error

    def ask(self, messages: list[Message], sampling: SamplingConfig, seed: int) -> str:
        settings = {"max_tokens": sampling.max_tokens, "temperature": sampling.temperature, "seed": seed}
        said = self._server.ask({"messages": messages, **settings, **self._effort}, _content)
        return well_formed(str(said or ""))

    def close(self) -> None:
        self._server.close()


def _content(answer: Any) -> Any:
    return answer["choices"][0]["message"]["content"]

"""The models that a judge can ask: one in this process, or any OpenAI-compatible server."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from threading import Lock
from typing import TypeVar

import httpx
import torch
from torch import Tensor

from claw.config.schema import EmbeddedConfig, ModelConfig, SamplingConfig, number
from claw.errors import ClawError, first_line
from claw.markup import well_formed
from claw.model.loading import load_network, load_template
from claw.model.lora import use_adapter
from claw.policy.embedded import EmbeddedEngine
from claw.policy.engine import BASE
from claw.policy.policy import Call, Policy
from claw.records import Failure, Ids, Message
from claw.rewards.scorer import Resources
from claw.services.http.calls import CallError, client_for, post

KEY_VARIABLE = "CLAW_JUDGE_API_KEY"
CACHE_TOKENS, READ_AT_ONCE = 6144, 8
CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

One = TypeVar("One")
Other = TypeVar("Other")


class Reading(StrEnum):
    auto = "auto"  # labels for a local model on a CPU, else words
    labels = "labels"  # from its probabilities for a few tokens
    words = "words"  # from what it writes


@dataclass
class JudgeSettings:
    """What every reward that asks a language model has in common."""

    model: str | None = None
    url: str | None = None
    reading: Reading = Reading.auto
    max_chars: int = number(4000, at_least=40)  # of each text
    max_tokens: int = number(1024, at_least=1)  # of an answer in words
    timeout_s: float = number(120.0, above=0)
    retries: int = number(2, at_least=0)
    parallel: int = number(8, at_least=1)

    def __post_init__(self) -> None:
        if self.url and self.reading is Reading.labels:
            raise ValueError("reading=labels needs a local model. Leave reward.url or reward.reading out.")

    def connect(
        self, resources: Resources, by_labels: Callable[..., One], by_words: Callable[..., Other]
    ) -> One | Other:
        """Opens the model, and gives it to one of the two kinds of reader."""
        self._model: LocalModel | RemoteModel
        on_cpu = resources.config.hardware.device == "cpu"
        if self.url:
            self._model = RemoteModel(self.url, self.model, self.timeout_s)
            return by_words(self._model)
        usual = CPU_MODEL if on_cpu else resources.config.model.path
        self._model = LocalModel(self.model or usual, resources, self.timeout_s)
        labels = self.reading is Reading.labels or (self.reading is Reading.auto and on_cpu)
        return by_labels(self._model) if labels else by_words(self._model)

    def close(self) -> None:
        self._model.close()


class LocalModel:
    """The policy's own base model costs no memory: it is the same engine, with the adapter off."""

    def __init__(self, path: str, resources: Resources, timeout_s: float) -> None:
        self.path, self._timeout_s, config = path, timeout_s, resources.config
        if path == config.model.path and resources.policy.engine.keeps_versions:
            self._policy, self._network = resources.policy, resources.network.base
        else:
            model = ModelConfig(path)
            self._network = load_network(
                model, replace(config.hardware, device=config.hardware.spare_device), seed=None
            )
            engine = EmbeddedEngine(replace(config, engine=EmbeddedConfig(cache_tokens=CACHE_TOKENS)), self._network)
            self._policy = Policy(engine, load_template(model), self._network.context_tokens)
        self.template, self._cache, self._reading = self._policy.template, self._network.runner.new_cache(), Lock()

    def ask(self, messages: list[Message], sampling: SamplingConfig, seed: int) -> str:
        call = Call(messages, seed, deadline=time.monotonic() + self._timeout_s)
        (turn,) = self._policy.reply([call], sampling, BASE)
        if isinstance(turn, Failure):
            raise CallError(f"{turn.detail} Lower reward.max_chars.", final=True)
        return turn.reply

    def states(self, prompts: Sequence[Ids]) -> list[Tensor | None]:
        """What the output head would read after each prompt. One that is too long gets None."""
        found: dict[Ids, Tensor] = {}
        fitting = [ids for ids in prompts if len(ids) < self._network.context_tokens]
        for some in (fitting[at : at + READ_AT_ONCE] for at in range(0, len(fitting), READ_AT_ONCE)):
            with self._reading, use_adapter(self._network.base_adapter):
                if len(self._cache) > CACHE_TOKENS:
                    self._cache = self._network.runner.new_cache()
                found.update(zip(some, self._cache.states(list(map(self._cache.add, some))), strict=True))
        return list(map(found.get, prompts))

    @torch.no_grad()
    def chances(self, state: Tensor, tokens: Ids) -> list[float]:
        """Among these alone."""
        with use_adapter(self._network.base_adapter):
            return self._network.logprobs(state[None], 1, tokens)[0].exp().tolist()

    def close(self) -> None:
        pass


class RemoteModel:
    def __init__(self, url: str, name: str | None, timeout_s: float) -> None:
        try:
            base = httpx.URL(url)
            self._http = client_for(str(base if base.path.strip("/") else base.join("/v1")), KEY_VARIABLE, timeout_s)
            self._name = name or self._http.get("models").raise_for_status().json()["data"][0]["id"]
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            raise ClawError(
                f"The judge at {url} lists no model ({first_line(error)}). "
                f"Check reward.url and {KEY_VARIABLE}, or name the model with reward.model."
            ) from error

    def ask(self, messages: list[Message], sampling: SamplingConfig, seed: int) -> str:
        body = {"model": self._name, "messages": messages, "seed": seed, "temperature": sampling.temperature}
        body |= {"max_completion_tokens": sampling.max_tokens}
        said = post(self._http, "chat/completions", body, lambda answer: answer["choices"][0]["message"]["content"])
        return well_formed(str(said or ""))

    def close(self) -> None:
        self._http.close()

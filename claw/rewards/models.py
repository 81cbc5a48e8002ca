"""The models that a judge can ask: one in this process, or any OpenAI-compatible server."""

import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import httpx

from claw.config.schema import Config, EmbeddedConfig, ModelConfig, SamplingConfig
from claw.errors import ClawError, first_line
from claw.model.loading import load_network, load_template
from claw.policy.embedded import EmbeddedEngine
from claw.policy.engine import BASE
from claw.policy.policy import Call, Policy
from claw.records import Failure, Message
from claw.rewards.cases import JudgeError
from claw.web import is_loopback

KEY_VARIABLE = "CLAW_JUDGE_API_KEY"
CACHE_TOKENS = 8192


class LocalModel:
    """The policy's own base model costs no memory: it is the same engine, with the adapter off."""

    def __init__(self, path: str, config: Config, policy: Policy, timeout_s: float) -> None:
        self.path, self.policy, self._timeout_s = path, policy, timeout_s
        if path != config.model.path:
            model = ModelConfig(path)
            template, network = load_template(model), load_network(model, config.hardware, adapter_seed=None)
            settings = replace(config, engine=EmbeddedConfig(cache_tokens=CACHE_TOKENS))
            self.policy = Policy(EmbeddedEngine(settings, network, Path()), template, network.context_tokens)

    def ask(self, messages: list[Message], sampling: SamplingConfig, seed: int) -> str:
        call = Call(messages, seed, deadline=time.monotonic() + self._timeout_s)
        (turn,) = self.policy.reply([call], sampling, BASE)
        if isinstance(turn, Failure):
            raise JudgeError(f"{turn.detail} Lower reward.max_chars.")
        return turn.reply

    def close(self) -> None:
        pass


class RemoteModel:
    def __init__(self, url: str, name: str | None, timeout_s: float) -> None:
        headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get(KEY_VARIABLE)) else {}
        try:
            base = httpx.URL(url)
            self._http = httpx.Client(
                base_url=base if base.path.strip("/") else base.join("/v1"),
                headers=headers,
                timeout=timeout_s,
                trust_env=not is_loopback(base.host),  # a proxy is for other machines
            )
            self._name = name or self._http.get("models").raise_for_status().json()["data"][0]["id"]
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            raise ClawError(
                f"The judge at {url} lists no model ({first_line(error)}). "
                f"Check reward.url and {KEY_VARIABLE}, or name the model with reward.model."
            ) from error

    def ask(self, messages: list[Message], sampling: SamplingConfig, seed: int) -> str:
        body = {"model": self._name, "messages": messages, "seed": seed, "temperature": sampling.temperature}
        try:
            response = self._http.post("chat/completions", json=body | {"max_completion_tokens": sampling.max_tokens})
        except httpx.HTTPError as error:
            raise JudgeError(f"It did not answer ({first_line(error)}).") from error
        with suppress(ValueError, LookupError, TypeError):
            return str(response.json()["choices"][0]["message"]["content"] or "")
        raise JudgeError(f"It answered {response.status_code}: {response.text.strip()[:200]}")

    def close(self) -> None:
        self._http.close()

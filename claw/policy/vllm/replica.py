"""One vLLM server: its replies, the weights that it has been given, and the command that starts it."""

import json
import os
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from claw.config.gpus import visible_gpus
from claw.config.schema import Config, Tuning, VllmConfig
from claw.errors import ClawError
from claw.model.network import Weights
from claw.model.paths import find_parts
from claw.model.revisions import pinned_revision
from claw.policy.engine import Request, Token
from claw.seeds import derive_seed
from claw.services.calls import LostError, RefusedError
from claw.services.placement import HOST, PORT, Launch, Placement
from claw.services.service import ManagedServer, Service

KEY_VARIABLE = "VLLM_API_KEY"  # vLLM's own. It is not a setting, since settings are stored and sent to W&B
FOR_ADAPTERS = "A server of your own needs --enable-lora, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and to see run_dir."
FOR_FULL_TUNING = "A server of your own needs VLLM_SERVER_DEV_MODE=1, and to see run_dir."
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the sizes that vLLM can reserve
CPU_CACHE_BYTES, CPU_MEMORY_SHARE = 2**30, 0.15
SHARED_BATCH_TOKENS = 2048  # on the learner's card, where its activations must stay small

IF_MISSING = (
    "With a GPU, install vLLM: pip install 'claw-rl[vllm]'. "
    "Without one, use engine=transformers, or start the run with scripts/run, which builds vLLM for the CPU."
)


class Replica:
    """One vLLM server."""

    def __init__(self, settings: VllmConfig, placement: Placement, command: Launch, full_tuning: bool) -> None:
        self._full_tuning = full_tuning
        self._held: dict[Path, str] = {}  # each version's folder, and the server's path to it
        own = ManagedServer(placement, command, settings.start_timeout_s, KEY_VARIABLE, restore=self._restore)
        key = _key_from_environment() if settings.url else None
        self.service = Service("vLLM", settings.url or own, settings.timeout_s, "engine", key)

    def ready(self) -> None:
        self.service.ready()
        if not self.service.process and self.service.refuses_key():
            remedy = f"Set {KEY_VARIABLE} to the key that the server was started with."
            raise ClawError(
                f"vLLM at {self.service.url} wants {'another' if self.service.headers else 'a'} key. {remedy}"
            )

    def complete(self, request: Request, name: str | None) -> list[Token]:
        """If the server is lost in mid-reply, the rest follows on from the tokens received."""
        tokens: list[Token] = []

        def continue_reply() -> None:
            if tokens and (len(tokens) == request.max_tokens or tokens[-1].id in request.stop_ids):
                return
            if tokens and request.grammar:
                raise RefusedError("vLLM was lost in a reply that follows a schema. Ask again.")
            rest = replace(
                request,
                prompt=request.prompt.extended(tuple(token.id for token in tokens)),
                max_tokens=request.max_tokens - len(tokens),
                seed=derive_seed(request.seed, len(tokens)) if tokens else request.seed,
            )
            with closing(self._parts(rest, name)) as parts:
                for token in (token for part in parts for token in _tokens(part, request.alternatives)):
                    tokens.append(token)
                    if request.ends_at(token):
                        return  # vLLM gives up a request whose connection has closed

        self.service.retry(continue_reply)
        return tokens

    def load(self, folder: Path) -> None:
        self.service.retry(lambda: self._load(folder))

    def unload(self, folder: Path) -> None:
        received = self._held.pop(folder)
        with suppress(RefusedError):  # a replacement never had it
            if not self._full_tuning:
                self.service.post("/v1/unload_lora_adapter", {"lora_name": folder.name})
        if self.service.process:
            self.service.process.discard(received)

    def _restore(self) -> None:
        for folder in list(self._held)[-1 if self._full_tuning else 0 :]:
            self._load(folder)

    def _load(self, folder: Path) -> None:
        post, process = self.service.post_once, self.service.process
        path = process.receive(folder) if process else str(folder)
        if not self._full_tuning:
            try:
                post("/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": path}, remedy=FOR_ADAPTERS)
            except RefusedError as error:
                if "already been loaded" not in str(error):  # it has, where only the answer was lost
                    raise
        else:
            post("/pause?mode=keep&clear_cache=false", {}, remedy=FOR_FULL_TUNING)
            post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
            cleared = post("/reset_prefix_cache", {})
            post("/resume", {})
            if cleared.content and cleared.json().get("success") is False:
                raise ClawError("vLLM kept its prefix cache of the old weights. Let no other client use it.")
        self._held[folder] = path

    def _parts(self, request: Request, name: str | None) -> Generator[dict[str, Any], None, None]:
        body = _body(request) | {"model": name}
        if request.listener is None and request.deadline is None:
            yield _checked(self.service.post_once("/v1/completions", body).json())
            return
        with closing(self.service.stream_once("/v1/completions", body | {"stream": True})) as lines:
            for part in (json.loads(line[6:]) for line in lines if line.startswith("data: {")):
                yield _checked(part)


def _key_from_environment() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):  # httpx's own error would show the key
        raise ClawError(f"{KEY_VARIABLE} holds a character that HTTP cannot send. Use printable ASCII.")
    return key


def _checked(part: dict[str, Any]) -> dict[str, Any]:
    """A server that is shutting down answers with what it has so far."""
    if "error" in part or any(choice["finish_reason"] in ("abort", "error") for choice in part["choices"]):
        raise LostError(f"vLLM failed in mid-reply: {part.get('error', 'it gave the request up')}")
    return part


def _body(request: Request) -> dict[str, Any]:
    return {
        "prompt": request.prompt.ids,
        "temperature": request.temperature,
        "max_tokens": request.max_tokens,
        "seed": request.seed,
        "allowed_token_ids": request.allowed,
        "stop_token_ids": request.stop_ids,
        "ignore_eos": request.grammar is None,  # a grammar ends with the end token
        "structured_outputs": request.grammar and {"grammar": request.grammar.source},
        "logprobs": request.alternatives,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        # A server's defaults for these would change the distribution without the learner knowing.
        "top_p": request.top_p,
        "top_k": request.top_k,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
    }


def _tokens(part: dict[str, Any], alternatives: int) -> Iterator[Token]:
    for choice in (choice for choice in part["choices"] if choice["token_ids"]):
        found = choice["logprobs"]
        for id_, logprob, top in zip(choice["token_ids"], found["token_logprobs"], found["top_logprobs"], strict=True):
            ranked = sorted(top.items(), key=lambda pair: -pair[1])[:alternatives]
            yield Token(id_, logprob, [(int(name.removeprefix("token_id:")), value) for name, value in ranked])


def launch(config: Config, settings: VllmConfig, weights: Weights, number: int) -> Launch:
    on_cpu, context = config.hardware.device == "cpu", weights.context_tokens
    parts = find_parts(config.model.path)
    options: dict[str, object] = {
        "host": HOST,
        "port": PORT,
        "dtype": config.hardware.dtype,
        "max-model-len": context,
        "max-num-seqs": settings.max_parallel_replies,
        "tensor-parallel-size": settings.tensor_parallel,
        "gpu-memory-utilization": settings.gpu_memory_share or CPU_MEMORY_SHARE,
        "generation-config": "vllm",
        "logprobs-mode": "processed_logprobs",
        "structured-outputs-config.backend": "guidance",  # llguidance, whose masks the learner uses
        "middleware": "claw_guard.Guard",
    }
    revisions = {"revision": pinned_revision(parts.model), "tokenizer-revision": pinned_revision(parts.tokenizer)}
    options |= {name: revision for name, revision in revisions.items() if revision}
    flags = ["--enable-prefix-caching", "--language-model-only"]  # a vision tower would only take memory
    environment = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    if config.model.tuning is Tuning.full:
        environment |= {"VLLM_SERVER_DEV_MODE": "1"}
    else:
        rank = next((rank for rank in LORA_RANKS if rank >= weights.lora_rank), LORA_RANKS[-1])
        options |= {"max-lora-rank": rank, "max-loras": 2 + bool(config.train.max_lag) + bool(parts.adapter)}
        flags += ["--enable-lora"]
        environment |= {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    if on_cpu:
        options |= {"kv-cache-memory-bytes": CPU_CACHE_BYTES, "max-num-batched-tokens": context, "block-size": 32}
        flags += ["--enforce-eager", "--no-enable-chunked-prefill"]  # there, a seeded prompt in pieces kills vLLM
        environment |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        environment |= {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // (settings.replicas or 1)))}
    elif not config.hardware.learners:
        options |= {"max-num-batched-tokens": max(SHARED_BATCH_TOKENS, settings.max_parallel_replies)}
        if card := config.hardware.device.partition(":")[2]:
            environment |= {"CUDA_VISIBLE_DEVICES": visible_gpus()[int(card)]}
    arguments = [f"--{name}={value}" for name, value in options.items()]
    tokenizer = [f"--tokenizer={parts.tokenizer}"] * (parts.tokenizer != parts.model)
    return Launch(
        f"vllm-{number}",
        [settings.executable, "serve", parts.model, *tokenizer, *arguments, *flags, *settings.extra_args],
        environment,
        gpus=0 if on_cpu or not config.hardware.learners else settings.tensor_parallel,
        port=settings.port and settings.port + number,
        port_key="engine.port",
        if_missing=IF_MISSING,
        imports="policy/vllm/inside",
    )

"""The vLLM engine: a stock `vllm serve`, started by the run or attached by URL."""

import json
import os
import shutil
import sysconfig
import threading
import uuid
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from claw.config.schema import Config, VllmConfig
from claw.errors import ClawError
from claw.model.network import Network
from claw.policy.engine import BASE, Request, Token
from claw.records import Completion
from claw.services import Child, Service, claim_port

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the sizes that vLLM can reserve
CPU_CACHE_BYTES = 2**30

ENVIRONMENT = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


class VllmEngine:
    constrains = True

    def __init__(self, config: Config, network: Network, folder: Path) -> None:
        assert isinstance(config.engine, VllmConfig)
        settings, self._network = config.engine, network
        self._adapters = folder.resolve() / "published"
        self._names: dict[int, str | None] = {BASE: None}  # each version's adapter in vLLM
        self._served = BASE
        self._loaded: set[str] = set()
        self._users: Counter[str | None] = Counter()
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(settings.max_parallel_replies)
        url, child = settings.url, None
        if url is None:
            port = claim_port(settings.port, "engine.port")
            url = f"http://127.0.0.1:{port}"
            command, environment = serve_command(config, settings, network.context_tokens, port)
            child = Child(command, folder / "logs" / "vllm.log", environment)
        self._service = Service("vLLM", url, child, settings.timeout_s, settings.start_timeout_s, "engine")

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        return list(self._threads.map(self._complete, requests))

    def _complete(self, request: Request) -> Completion:
        tokens = []
        with self._borrowing(request.version) as (version, name), closing(self._parts(request, name)) as parts:
            for token in (token for part in parts for token in _tokens(part, request.alternatives)):
                tokens.append(token)
                if request.listener and request.listener(token):
                    break  # vLLM gives up a request whose connection has closed
        return request.completion([token.id for token in tokens], [token.logprob for token in tokens], version)

    def _parts(self, request: Request, name: str | None) -> Generator[dict[str, Any], None, None]:
        body = _body(request) | {"model": name}
        if request.listener is None:
            yield self._service.post("/v1/completions", body).json()
            return
        with closing(self._service.stream("/v1/completions", body | {"stream": True})) as lines:
            for part in (json.loads(line[6:]) for line in lines if line.startswith("data: {")):
                if "error" in part:
                    raise ClawError(f"vLLM failed in mid-reply: {part['error']}")
                yield part

    @contextmanager
    def _borrowing(self, version: int | None) -> Iterator[tuple[int, str | None]]:
        with self._lock:
            version = self._served if version is None else version
            name = self._names[version]
            self._users.update([name])
        try:
            yield version, name
        finally:
            with self._lock:
                self._users -= Counter([name])

    def publish(self, version: int) -> None:
        # vLLM keys its prefix cache by the adapter's name, so no name is ever used twice.
        name = f"claw-{version}-{uuid.uuid4().hex[:8]}"
        self._network.save_adapter(self._adapters / name)
        self._service.post(
            "/v1/load_lora_adapter",
            {"lora_name": name, "lora_path": str(self._adapters / name)},
            remedy="A server of your own needs --enable-lora, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and to see run_dir.",
        )
        self._loaded.add(name)
        with self._lock:
            self._names[version] = name

    def serve(self, version: int) -> None:
        with self._lock:
            self._served, self._names = version, {BASE: None, version: self._names[version]}
            idle = self._loaded - {self._names[version], *self._users}
        for name in idle:
            self._service.post("/v1/unload_lora_adapter", {"lora_name": name})
            self._loaded.remove(name)
            shutil.rmtree(self._adapters / name)

    def forget(self) -> None:
        """vLLM batches by timing, so its last bits never repeat anyway."""

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._service.child is None:
            with suppress(ClawError):
                self.serve(BASE)
        self._service.close()
        shutil.rmtree(self._adapters, ignore_errors=True)


def _body(request: Request) -> dict[str, Any]:
    return {
        "prompt": request.prompt_ids,
        "temperature": request.temperature,
        "max_tokens": request.max_tokens,
        "seed": request.seed,
        "allowed_token_ids": request.allowed,
        "stop_token_ids": request.stop_ids,
        "ignore_eos": request.response_format is None,  # a grammar ends with the end token
        "response_format": request.response_format,
        "logprobs": request.alternatives,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        # A server's defaults for these would change the distribution behind the learner's back.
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


def serve_command(config: Config, settings: VllmConfig, context: int, port: int) -> tuple[list[str], dict[str, str]]:
    search = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    executable = shutil.which(settings.executable, path=search)
    if executable is None:
        raise ClawError(
            f"engine=vllm cannot find '{settings.executable}'. With a GPU, install it: pip install -e '.[vllm]'. "
            "Without one, use engine=transformers, or start the run with scripts/run, which builds it for the CPU."
        )
    options: dict[str, object] = {
        "host": "127.0.0.1",
        "port": port,
        "dtype": config.hardware.dtype,
        "max-model-len": context,
        "max-num-seqs": settings.max_parallel_replies,
        "gpu-memory-utilization": settings.gpu_memory_share,
        "generation-config": "vllm",
        "logprobs-mode": "processed_logprobs",
        "max-lora-rank": next((rank for rank in LORA_RANKS if rank >= config.model.lora_rank), LORA_RANKS[-1]),
        "max-loras": 2,
    }
    flags, environment = ["--enable-lora", "--enable-prefix-caching"], dict(ENVIRONMENT)
    if config.hardware.device == "cpu":
        options |= {"kv-cache-memory-bytes": CPU_CACHE_BYTES, "max-num-batched-tokens": context, "block-size": 32}
        flags += ["--enforce-eager", "--no-enable-chunked-prefill"]  # there, a seeded prompt in pieces kills vLLM
        environment |= {
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "OMP_NUM_THREADS": str(torch.get_num_threads()),
        }
    arguments = [f"--{name}={value}" for name, value in options.items()]
    return [executable, "serve", config.model.path, *arguments, *flags, *settings.extra_args], environment

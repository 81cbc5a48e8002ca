"""Times sampling through `claw serve`, and the same replies from the engine itself."""

import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import openai

from bench.claw_side import NumberedTasks, configure
from bench.workloads import MODEL, WORKLOADS
from claw.commands.build import build
from claw.config.gpus import has_fast_bf16
from claw.engines.engine import Request
from claw.rollouts.source import EnvSource

NAME, CLIENTS = "unshared", (1, 32)
WORKLOAD = WORKLOADS[NAME]
KEY = secrets.token_hex()

Ask = Callable[[range], int]  # answers these tasks at once, and returns the tokens that it wrote


def measure() -> dict[str, Any]:
    precision = ["hardware.dtype=bfloat16"] if has_fast_bf16() else []  # as a run chooses it
    with tempfile.TemporaryDirectory() as folder:
        with build(configure(NAME, 0, folder, 1, MODEL, *precision)) as loop:
            source = cast(EnvSource, loop.source)
            source.tasks = NumberedTasks(source.envs.starts, loop.config)
            loop.run(stop_requested=lambda: False)
            direct = tokens_per_second(partial(ask_engine, source.components))
        with served(loop.config.run_dir) as client:
            through = tokens_per_second(partial(ask_server, client))
    return {"engine_tokens_per_s": direct, "endpoint_tokens_per_s": through}


def tokens_per_second(ask: Ask) -> dict[int, float]:
    """By the number of clients. No prompt is asked twice, since it would be in the cache."""
    ask(range(1))
    rates = {}
    for clients in CLIENTS:
        rounds = [range(task, task + clients) for task in range(100 * clients, 100 * clients + 4, clients)]
        started = time.perf_counter()
        rates[clients] = sum(map(ask, rounds)) / (time.perf_counter() - started)
    return rates


def ask_engine(components: Any, tasks: range) -> int:
    prompts = [components.template.prompt(WORKLOAD.prompt(task)) for task in tasks]
    stop_ids = components.template.stop_ids  # as the server has
    requests = [Request(prompt, 1.0, WORKLOAD.reply_tokens, seed, stop_ids) for seed, prompt in enumerate(prompts)]
    return sum(len(completion.ids) for completion in components.policy.engine.generate(requests))


def ask_server(client: Any, tasks: range) -> int:
    def ask(task: int) -> int:
        reply = client.chat.completions.create(model="policy", messages=WORKLOAD.prompt(task), temperature=1.0)
        return reply.usage.completion_tokens

    with ThreadPoolExecutor(len(tasks)) as threads:
        return sum(threads.map(ask, tasks))


@contextmanager
def served(run: str) -> Iterator[openai.OpenAI]:
    command = sys.executable, "-um", "claw", "serve", run, "port=0"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"CLAW_API_KEY": KEY}) as server:
        try:
            assert server.stdout
            found = filter(None, (re.search(r"http\S+/v1", line) for line in server.stdout))
            yield openai.OpenAI(base_url=next(found)[0], api_key=KEY, max_retries=0)
        finally:
            server.kill()

"""The floating-point operations that a step cannot avoid, and the rate at which this machine multiplies."""

import time

import torch
from transformers import AutoConfig

from bench.workloads import LORA_RANK, MODEL, Workload


def step_flops(workload: Workload) -> float:
    """Each distinct prefix is read once to sample, and once forwards and backwards to train."""
    config = AutoConfig.from_pretrained(MODEL)
    width, inner = config.hidden_size, config.intermediate_size
    shared = width * config.num_key_value_heads // config.num_attention_heads
    shapes = [(width, width)] * 2 + [(width, shared)] * 2 + [(width, inner)] * 3
    frozen = config.num_hidden_layers * sum(rows * columns for rows, columns in shapes)
    adapter = config.num_hidden_layers * sum(LORA_RANK * (rows + columns) for rows, columns in shapes)

    depths = list(range(workload.system_tokens)) * (1 if workload.shared_system else workload.tasks)
    for observed in workload.observed_tokens:
        prompt = workload.system_tokens + observed
        end = workload.system_tokens + workload.turns * (observed + workload.reply_tokens) - 1
        depths += [*range(workload.system_tokens, prompt), *list(range(prompt, end)) * workload.group_size]
    written = workload.tasks * workload.group_size * workload.turns * workload.reply_tokens

    # A frozen weight takes three products (sample, forward, backward) and a trained one four.
    # Attention takes two when reading and four more backwards.
    products = 3 * (frozen * len(depths) + width * config.vocab_size * written) + 4 * adapter * len(depths)
    return 2.0 * (products + 8 * config.num_hidden_layers * width * sum(depths))


def matmul_rate() -> float:
    """Operations a second: the best of ten products of two square matrices."""
    on_gpu = torch.cuda.is_available()
    size, device, dtype = (8192, "cuda", torch.bfloat16) if on_gpu else (2048, "cpu", torch.float32)
    matrix, seconds = torch.randn(size, size, device=device, dtype=dtype), []
    for _ in range(10):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)

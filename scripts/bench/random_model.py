"""One GRPO step on a random model, in claw and in plain transformers and PEFT. Both sample, train and update."""

import random
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from peft import LoraConfig, get_peft_model

from bench.workloads import LEARNING_RATE, LORA_ALPHA, LORA_RANK
from claw.config.compose import compose
from claw.config.device import is_host
from claw.config.gpus import card
from claw.learn.batch import Batch, Sample
from claw.learn.trainer import LocalTrainer
from claw.model import flex, machine
from claw.model.layout import fit_to_hardware
from claw.model.loading import load_network
from claw.model.memory import MemoryNeeds
from claw.policy.embedded import EmbeddedEngine
from claw.policy.engine import Request
from claw.records import Ids, Prompt

QWEN3_1_7B = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "vocab_size": 151_936}
QWEN3_1_7B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
TINY = QWEN3_1_7B | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "vocab_size": 512,
    "head_dim": 16,
}


class Size(NamedTuple):
    model: dict[str, Any]
    dtype: str
    tasks: int
    prompt_tokens: int
    reply_tokens: int


SIZES = {"cuda": Size(QWEN3_1_7B, "bfloat16", 8, 512, 128), "cpu": Size(TINY, "float32", 2, 32, 8)}
GROUP_SIZE = 8
PLAIN_BYTES, PLAIN_ROW_BYTES = 6 * 2**30, 3 * 2**30  # on a card: before a micro-batch, and for each of its sequences


def save(path: str, device: str) -> dict[str, Any]:
    torch.manual_seed(0)
    architecture = transformers.AutoConfig.for_model("qwen3", **SIZES[device].model)
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(architecture, dtype=torch.bfloat16).save_pretrained(path)
    return {}


def claw(path: str, device: str, steps: int) -> dict[str, Any]:
    size, gaps = SIZES[device], list[float]()
    settings = f"hardware={'cpu' if is_host(device) else 'gpu'}", "engine=transformers", "method=rl", "env=bandit"
    asked = compose([*settings, f"model.path={path}", "train.optimizer=adamw", "method.entropy_weight=0"])
    config = fit_to_hardware(asked, gpus=int(not is_host(device)))
    machine.tune_process(config.hardware)
    network = load_network(config.model, config.hardware, seed=0)
    engine, trainer = EmbeddedEngine(config, network), LocalTrainer(network, config.method, config.train)

    def step(number: int, prompts: list[Ids]) -> None:
        engine.publish(number)
        engine.serve(number)
        requests = [Request(Prompt(ids), 1.0, size.reply_tokens, seed) for seed, ids in enumerate(prompts)]
        replies = zip(requests, engine.generate(requests), strict=True)
        engine.clear_cache()
        samples = [Sample(one.prompt, reply, _advantage(one.seed), None, True) for one, reply in replies]
        tokens = len(samples) * size.reply_tokens
        gaps.append(trainer.backward(Batch(samples, tokens, learn=True)).gap / tokens)
        trainer.step(LEARNING_RATE)

    with machine.torch_settings(config.hardware):
        seconds = _time_steps(step, device, steps)
    needs, model, cache_tokens = MemoryNeeds.of(config), size.model, getattr(config.engine, "cache_tokens", 0)
    estimate = needs.to_learn(config.hardware.micro_batch_tokens) + needs.to_sample(cache_tokens)
    kernel = network.device, network.dtype, model["num_key_value_heads"], model["head_dim"]
    return {
        "seconds": seconds,
        "estimate_gb": estimate / 1e9,
        "logprob_gap": max(gaps),
        "sparse_attention": not is_host(device) and flex.works(*kernel),
        "cache_tokens": cache_tokens,
    }


def plain(path: str, device: str, steps: int) -> dict[str, Any]:
    size, rows = SIZES[device], _plain_micro_batch(device)
    base = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=size.dtype, device_map=device)
    model = get_peft_model(base, LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear")).eval()
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], LEARNING_RATE, fused=True)

    def step(_: int, prompts: list[Ids]) -> None:
        ids, length = torch.tensor(prompts, device=device), size.reply_tokens
        options = {"do_sample": True, "top_k": 0, "min_new_tokens": length, "max_new_tokens": length}
        episodes = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
        advantages = torch.tensor([_advantage(index) for index in range(rows)], device=device)
        for group in episodes.split(rows):
            logits = model(input_ids=group[:, :-1], logits_to_keep=length, use_cache=False).logits.float()
            sampled = logits.log_softmax(-1).gather(2, group[:, -length:, None])[..., 0]
            (-(advantages[:, None] * sampled).sum() / (len(episodes) * length)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"seconds": _time_steps(step, device, steps), "micro_batch": rows}


def _plain_micro_batch(device: str) -> int:
    """The most sequences that the card holds, up to a group."""
    room = GROUP_SIZE if is_host(device) else (card(device).memory_bytes - PLAIN_BYTES) // PLAIN_ROW_BYTES
    return next((rows for rows in (GROUP_SIZE, 4) if rows <= room), 2)


def _advantage(index: int) -> float:
    return 1.0 if index % 2 else -1.0


def _time_steps(step: Callable[[int, list[Ids]], None], device: str, steps: int) -> list[float]:
    size, generator, seconds = SIZES[device], random.Random(0), []
    for number in range(steps):
        tasks = [
            tuple(generator.choices(range(size.model["vocab_size"]), k=size.prompt_tokens)) for _ in range(size.tasks)
        ]
        started = time.perf_counter()
        step(number, [task for task in tasks for _ in range(GROUP_SIZE)])
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - started)
    return seconds

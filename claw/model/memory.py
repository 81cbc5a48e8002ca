"""Estimates a run's memory from its models' configs, before any weights are loaded."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from claw.config.schema import (
    MIN_CACHE_TOKENS,
    PARALLEL_REPLIES,
    Config,
    EmbeddedConfig,
    HardwareConfig,
    ModelConfig,
    Optimizer,
    Tuning,
    VllmConfig,
)
from claw.errors import ClawError
from claw.model.linear import packed_bytes
from claw.model.network import HEAD_ROWS
from claw.model.shape import Shape

GB = 2**30
PROCESS_BYTES = 0.75 * GB  # CUDA's context and workspaces, or torch itself on a CPU
SMALLEST_CHUNK = 128  # tokens; below this a step is too slow to be worth starting
VLLM_WORKING_BYTES = 1.5 * GB  # activations, CUDA graphs and adapters, which come out of its share
VLLM_MAX_SHARE = 0.9  # the largest share of a GPU that vLLM gets
SPARE_SHARE = 0.05  # of the learner's GPU, which stays free if there is room enough without it
SLACK = 1.1  # what the allocator holds for each byte of the tensors that come and go
# Copies of a micro-batch's prefix, as keys and values: three in prefix caches, two that attention reads, two gradients.
PATH_COPIES = 7
CACHE_COPIES = 8  # for each token of a micro-batch: the prefix cache keeps four micro-batches, and doubles as it grows
BLOCK_TOKENS = 1024  # of a micro-batch that attend at once. Each such block may keep its own copy of the prefix
STORE_COPIES = 1.5  # of a token in the embedded engine's cache, whose store has room to grow
GATHERED_BYTES = 6  # for each of its numbers, in decoding's padded rows. Their keys are in fp32
CPU_CONTEXT = 2048  # tokens of a prompt that are counted on a CPU, where longer ones are rare and memory can be swapped
MAX_CPU_CACHE_BYTES = 16 * GB  # several runs may share a large machine
CPU_CACHE_SHARE = 0.5  # of the memory that is left. The machine has other work
REPLY_TOKENS, MAX_REPLIES = 512, 512  # on a GPU, each reply under way gets this much of the cache
HEAD_COPIES = 12  # of the fp32 log-probs: the student's, the teacher's, the loss's terms and their gradients


@dataclass(frozen=True)
class RewardModel:
    """A judge or a classifier that a scorer loads beside the policy."""

    path: str
    device: str
    tokens: int  # whose keys and values it holds at once, at most
    classifier: bool = False
    own_process: bool = False

    def bytes_beside(self, hardware: HardwareConfig) -> float:
        """What it takes from the learner's device."""
        if self.device.removesuffix(":0") != hardware.device.removesuffix(":0"):
            return 0
        try:
            shape = Shape.of(ModelConfig(self.path), self.classifier)
        except ClawError:  # its scorer says what is wrong with it
            return 0
        size, at_once = getattr(torch, hardware.dtype).itemsize, hardware.micro_batch_tokens
        if self.classifier:
            size, at_once = 4 if self.device == "cpu" else shape.dtype.itemsize, self.tokens
        working = size * (shape.cached * self.tokens + at_once * shape.sides / shape.layers)
        return PROCESS_BYTES * self.own_process + size * shape.weights + SLACK * working


@dataclass(frozen=True)
class MemoryNeeds:
    """The bytes that the learner, the engine and the reward models need on one device."""

    learner: float  # without a micro-batch's activations
    per_token: float  # of a micro-batch
    engine: float  # with room for one full context
    roomy_engine: float  # with room for four
    rewards: float
    per_cached_token: float  # in the embedded engine

    @classmethod
    def of(cls, config: Config, reward_models: Sequence[RewardModel] = ()) -> "MemoryNeeds":
        shape, hardware, engine = Shape.of(config.model), config.hardware, config.engine
        size, full = getattr(torch, hardware.dtype).itemsize, config.model.tuning is Tuning.full
        longest = min(shape.context, CPU_CONTEXT) if hardware.device == "cpu" else shape.context
        ranks, model, context = hardware.learners, size * shape.weights, size * shape.cached * longest
        working = PATH_COPIES * context + 4 * HEAD_COPIES * HEAD_ROWS * shape.vocabulary
        working += (size + 4) * shape.largest * full  # the head's gradient, before it is added to the sum
        learner = PROCESS_BYTES + _weights_bytes(config, shape) + SLACK * working
        # A little more than what the linear layers read and write. Norms keep their inputs in fp32, and in full
        # tuning their outputs too.
        activations = shape.sides * (1.05 * size + 0.2 * (4 + size * full))
        activations += 0.15 * shape.sides * (4 - size) * (hardware.device == "cpu")  # whose attention is in fp32
        per_token = SLACK * (activations + size * shape.cached * CACHE_COPIES + context / BLOCK_TOKENS)
        if ranks and hardware.device == "cpu" and hardware.on_this_machine:  # they share its memory
            learner, per_token = ranks * learner, ranks * per_token
        least = roomy = 0.0
        if not isinstance(engine, VllmConfig):
            tokens = engine.cache_tokens or MIN_CACHE_TOKENS if isinstance(engine, EmbeddedConfig) else 0
            cached = size * shape.cached * tokens
            versions = 3 * model if full else 8 * config.model.lora_rank * shape.sides
            least = roomy = cached + versions + (model if ranks else 0)
        elif not engine.url:
            least, roomy = (VLLM_WORKING_BYTES + (model + count * context) / engine.tensor_parallel for count in (1, 4))
            learner += 0 if ranks else PROCESS_BYTES  # vLLM's own, which is outside its share
        rewards = sum(one.bytes_beside(hardware) for one in reward_models)
        caches = 2 if config.train.max_lag else 1  # replies of the last version may still be under way
        return cls(
            learner, per_token, least, roomy, rewards, caches * (STORE_COPIES * size + GATHERED_BYTES) * shape.cached
        )


def _weights_bytes(config: Config, shape: Shape) -> float:
    """The learner's models, with the gradients and the optimiser's state. With ranks, one rank's."""
    size, full = getattr(torch, config.hardware.dtype).itemsize, config.model.tuning is Tuning.full
    ranks, method = config.hardware.learners, config.method
    by_layer = ranks and shards_layers(config)

    def frozen(one: Shape) -> float:
        if ranks and by_layer:
            return size * (one.weights / ranks + one.outer)
        packed = (
            packed_bytes(getattr(torch, config.hardware.dtype), one.dtype) if config.hardware.device == "cpu" else 0
        )
        return (size + packed) * one.weights

    trained = shape.weights if full else config.model.lora_rank * shape.sides
    muon = config.train.optimizer is Optimizer.muon
    moments = 4 * (trained + shape.outer * full) if muon else 8 * trained
    # Whole on the device: each trained weight with its fp32 gradient, and an adapter's cast to the model's dtype.
    whole = (size + 4 + 4 * (not full and size < 4)) * (shape.outer if full and by_layer else trained)
    total = whole + ((8 * trained + moments) / ranks if ranks else 4 * trained * (full and size < 4) + moments)
    if by_layer:  # two layers with the buffers that they arrive in, and one's gradient with the one that it leaves in
        total += (4 * size + 8 * full) * shape.layer
    total += frozen(shape) if not full or method.reads_base else 0
    return total + (frozen(Shape.of(replace(config.model, path=path))) if (path := method.other_teacher) else 0)


def shards_layers(config: Config) -> bool:
    """Whether ranks gather one layer at a time. A frozen base is faster whole, so LoRA does it only on demand."""
    chosen = config.hardware.shard_layers
    return config.model.tuning is Tuning.full if chosen is None else chosen


def fit(config: Config, device_bytes: float, reward_models: Sequence[RewardModel] = ()) -> Config:
    """Returns the config with vLLM's memory share and a micro-batch size that fit. Raises if nothing fits."""
    hardware = config.hardware
    if (hardware.learners or 0) > 1 and hardware.shard_layers is None and not shards_layers(config):
        with suppress(ClawError):
            return _fit(config, device_bytes, reward_models)
        config = replace(config, hardware=replace(hardware, shard_layers=True))
    return _fit(config, device_bytes, reward_models)


def _fit(config: Config, device_bytes: float, reward_models: Sequence[RewardModel]) -> Config:
    hardware, engine, needs = config.hardware, config.engine, MemoryNeeds.of(config, reward_models)
    budget, fixed = min(device_bytes, (hardware.memory_gb or float("inf")) * GB), needs.learner + needs.rewards
    on_gpu, least = hardware.device != "cpu", fixed + SMALLEST_CHUNK * needs.per_token
    separate_gpus, engine_bytes = bool(hardware.learners and on_gpu and isinstance(engine, VllmConfig)), needs.engine
    if on_gpu and isinstance(engine, VllmConfig) and not engine.url:
        usual = fixed + hardware.micro_batch_tokens * needs.per_token + SPARE_SHARE * budget
        spare = max(needs.engine, budget - usual, min(needs.roomy_engine, (budget - least + needs.engine) / 2))
        default = VLLM_MAX_SHARE * budget if separate_gpus else spare
        engine_bytes = device_bytes * engine.gpu_memory_share if engine.gpu_memory_share else default
        engine_bytes = min(engine_bytes, VLLM_MAX_SHARE * device_bytes)
        engine = replace(engine, gpu_memory_share=round(engine_bytes / device_bytes, 3))
    room = budget if separate_gpus else budget - engine_bytes
    if engine_bytes < needs.engine or room < least:
        where = f"{'each' if separate_gpus else 'the'} {'GPU' if on_gpu else 'machine'} has {budget / GB:.1f} GB"
        rewards = f", the reward's models {needs.rewards / GB:.1f} GB" if needs.rewards else ""
        problem = f"the learner needs {(least - needs.rewards) / GB:.1f} GB{rewards}"
        problem += f" and the engine {needs.engine / GB:.1f} GB, and {where}"
        advice = _advice(config, engine_bytes < needs.engine, bool(rewards))
        raise ClawError(f"{config.model.path} does not fit: {problem}. {advice}")
    if on_gpu and hardware.learners:
        room = max(least, room - SPARE_SHARE * budget)
    chunk = min(hardware.micro_batch_tokens, max(SMALLEST_CHUNK, int((room - fixed) / needs.per_token)))
    if isinstance(engine, EmbeddedConfig):
        left = room - fixed - chunk * needs.per_token
        left = left - SPARE_SHARE * budget if on_gpu else min(CPU_CACHE_SHARE * left, MAX_CPU_CACHE_BYTES)
        engine = _sized(engine, int(left / needs.per_cached_token), on_gpu)
    return replace(config, engine=engine, hardware=replace(hardware, micro_batch_tokens=chunk))


def _sized(engine: EmbeddedConfig, room_tokens: int, on_gpu: bool) -> EmbeddedConfig:
    """The cache only takes memory as it fills. On a CPU, more replies at once would be no faster."""
    tokens = engine.cache_tokens or max(MIN_CACHE_TOKENS, room_tokens)
    replies = max(PARALLEL_REPLIES, min(MAX_REPLIES, tokens // REPLY_TOKENS) if on_gpu else 0)
    return replace(engine, cache_tokens=tokens, max_parallel_replies=engine.max_parallel_replies or replies)


def _advice(config: Config, engine_short: bool, local_rewards: bool) -> str:
    hardware, vllm = config.hardware, isinstance(config.engine, VllmConfig)
    on_gpu, full = hardware.device != "cpu", config.model.tuning is Tuning.full
    options = {
        "leave engine.gpu_memory_share out": getattr(config.engine, "gpu_memory_share", None),
        "raise hardware.memory_gb": hardware.memory_gb,
        "serve the reward's model elsewhere and set reward.url": local_rewards,
        "leave hardware.shard_layers out": hardware.learners and hardware.shard_layers is False,
        "use model.tuning=lora": full,
        "use engine=transformers, which shares the learner's weights": vllm and not hardware.learners,
        "use hardware=multi_gpu": on_gpu and not hardware.learners,
        "raise hardware.learners": on_gpu and hardware.learners and not engine_short and shards_layers(config),
        "raise engine.tensor_parallel": engine_short and hardware.learners,
        "lower model.context_tokens": True,
        "use hardware=cpu": on_gpu and not hardware.learners,
    }
    return f"{', '.join(option for option, apt in options.items() if apt)}, or choose a smaller model.".capitalize()

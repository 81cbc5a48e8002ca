"""Estimates a run's memory from the model's config, before any weights are loaded."""

from dataclasses import dataclass, replace

import torch
import transformers

from claw.config.schema import Config, EmbeddedConfig, Optimizer, Tuning, VllmConfig
from claw.errors import ClawError
from claw.model.files import load_architecture, model_class
from claw.model.loading import context_tokens
from claw.model.network import HEAD_ROWS
from claw.model.paths import loading

GB = 2**30
PROCESS_BYTES = 0.75 * GB  # CUDA's context and workspaces, or torch itself on a CPU
SMALLEST_CHUNK = 128  # tokens; below this a step is too slow to be worth starting
VLLM_WORKING_BYTES = 1.5 * GB  # activations, CUDA graphs and adapters, which come out of its share
VLLM_MAX_SHARE = 0.9  # the largest share of a GPU that vLLM gets
PATH_COPIES = 6  # copies of the keys and values of a micro-batch's prefix, with their gradients
HEAD_COPIES = 8  # copies of a chunk's log-probs: the student's, teacher's and base's, and their gradients


@dataclass(frozen=True)
class Shape:
    """A model's sizes, counted in elements and not bytes."""

    weights: int
    adapter: int
    cached: int  # keys and values per token
    activations: int  # kept for the backward pass, per token
    vocabulary: int
    context: int

    @classmethod
    def of(cls, config: Config, path: str) -> "Shape":
        architecture = load_architecture(path)
        with loading(path), torch.device("meta"):
            model = model_class(architecture).from_config(architecture, trust_remote_code=False)
        head, text = model.get_output_embeddings(), architecture.get_text_config()
        linear = torch.nn.Linear, transformers.Conv1D
        modules = ((name, module) for name, module in model.named_modules() if module is not head)
        layers = {name: module.weight.shape for name, module in modules if isinstance(module, linear)}
        sides = sum(map(sum, layers.values()))
        keys = sum(min(shape) for name, shape in layers.items() if name.endswith(("k_proj", "v_proj")))
        return cls(
            weights=sum(parameter.numel() for parameter in model.parameters()),
            adapter=config.model.lora_rank * sides,
            cached=keys or 2 * text.hidden_size * text.num_hidden_layers,
            activations=sides * 5 // 4,  # what its linear layers read and write, and a little between them
            vocabulary=text.vocab_size,
            context=context_tokens(architecture, config.model),
        )


@dataclass(frozen=True)
class MemoryNeeds:
    """The bytes that the learner and the engine need on one device."""

    learner: float  # without a micro-batch's activations
    per_token: float  # of a micro-batch
    engine: float  # with room for one full context
    roomy_engine: float  # with room for four

    @classmethod
    def of(cls, config: Config) -> "MemoryNeeds":
        shape, method, engine = Shape.of(config, config.model.path), config.method, config.engine
        size, full = getattr(torch, config.hardware.dtype).itemsize, config.model.tuning is Tuning.full
        ranks, model, context = config.hardware.learners, size * shape.weights, size * shape.cached * shape.context
        trained = shape.weights if full else shape.adapter
        moments = 4 if config.train.optimizer is Optimizer.muon else 8
        masters = 8 if ranks else 4 * (full and size < 4)  # with ranks, also their reduced gradients
        learner = PROCESS_BYTES + model + trained * (4 * (not full) + 4 + (masters + moments) / (ranks or 1))
        learner += PATH_COPIES * context + 4 * HEAD_COPIES * HEAD_ROWS * shape.vocabulary
        teacher = method.other_teacher
        learner += size * Shape.of(config, teacher).weights if teacher else 0
        learner += model if full and method.reads_base else 0
        least = roomy = 0.0
        if not isinstance(engine, VllmConfig):
            cached = size * shape.cached * (engine.cache_tokens if isinstance(engine, EmbeddedConfig) else 0)
            least = roomy = cached + (3 * model if full else 8 * shape.adapter) + (model if ranks else 0)
        elif not engine.url:
            least, roomy = (VLLM_WORKING_BYTES + (model + count * context) / engine.tensor_parallel for count in (1, 4))
            learner += 0 if ranks else PROCESS_BYTES  # vLLM's own, which is outside its share
        return cls(learner, size * shape.activations, least, roomy)


def shards_layers(config: Config) -> bool:
    """Whether ranks gather one layer at a time. A frozen base is faster whole, so LoRA does it only on demand."""
    chosen = config.hardware.shard_layers
    return config.model.tuning is Tuning.full if chosen is None else chosen


def fit(config: Config, device_bytes: float) -> Config:
    """Returns the config with vLLM's memory share and a micro-batch size that fit. Raises if nothing fits."""
    hardware, engine, needs = config.hardware, config.engine, MemoryNeeds.of(config)
    budget = min(device_bytes, (hardware.memory_gb or float("inf")) * GB)
    on_gpu, least = hardware.device != "cpu", needs.learner + SMALLEST_CHUNK * needs.per_token
    separate_gpus, engine_bytes = bool(hardware.learners and on_gpu and isinstance(engine, VllmConfig)), needs.engine
    if on_gpu and isinstance(engine, VllmConfig) and not engine.url:
        usual = needs.learner + hardware.micro_batch_tokens * needs.per_token
        spare = max(needs.engine, budget - usual, min(needs.roomy_engine, (budget - least + needs.engine) / 2))
        default = VLLM_MAX_SHARE * budget if separate_gpus else spare
        engine_bytes = device_bytes * engine.gpu_memory_share if engine.gpu_memory_share else default
        engine_bytes = min(engine_bytes, VLLM_MAX_SHARE * device_bytes)
        engine = replace(engine, gpu_memory_share=round(engine_bytes / device_bytes, 3))
    room = budget if separate_gpus else budget - engine_bytes
    if engine_bytes < needs.engine or room < least:
        where = f"{'each' if separate_gpus else 'the'} {'GPU' if on_gpu else 'machine'} has {budget / GB:.1f} GB"
        problem = f"the learner needs {least / GB:.1f} GB and the engine {needs.engine / GB:.1f} GB, and {where}"
        raise ClawError(f"{config.model.path} does not fit: {problem}. {_advice(config, engine_bytes < needs.engine)}")
    chunk = min(hardware.micro_batch_tokens, int((room - needs.learner) / needs.per_token))
    return replace(config, engine=engine, hardware=replace(hardware, micro_batch_tokens=chunk))


def _advice(config: Config, engine_short: bool) -> str:
    hardware, vllm = config.hardware, isinstance(config.engine, VllmConfig)
    on_gpu, full = hardware.device != "cpu", config.model.tuning is Tuning.full
    options = {
        "leave engine.gpu_memory_share out": getattr(config.engine, "gpu_memory_share", None),
        "raise hardware.memory_gb": hardware.memory_gb,
        "use model.tuning=lora": full,
        "use engine=transformers, which shares the learner's weights": vllm and not hardware.learners,
        "use hardware=multi_gpu": on_gpu and not hardware.learners,
        "raise hardware.learners": on_gpu and hardware.learners and not engine_short and full,
        "raise engine.tensor_parallel": engine_short and hardware.learners,
        "lower model.context_tokens": True,
        "use hardware=cpu": on_gpu and not hardware.learners,
    }
    return f"{', '.join(option for option, apt in options.items() if apt)}, or choose a smaller model.".capitalize()

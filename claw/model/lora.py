"""LoRA: adds an adapter to a model, with a forward pass that is faster than PEFT's and can differ by thread."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from peft.tuners import lora
from torch import Tensor, nn

from claw.config.schema import ModelConfig
from claw.errors import ClawError, first_line
from claw.model.paths import adapter_settings

# In a mixture of experts, PEFT takes these names for the experts' own stacked weights, which are no linear layers.
EXPERT_NAMES = ("gate", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")
MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")  # PEFT refuses their out_proj
# An adapter with one of these is more than two matrices on a linear layer.
NOT_PLAIN = (
    *("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "target_parameters"),
    *("layer_replication", "alora_invocation_tokens"),
)
HALF_ROUNDING = 2**-25  # half the spacing of the smallest 16-bit floats

Adapter = Mapping[nn.Module, tuple[Tensor, Tensor]]  # each layer's two matrices; an empty one is the base model
_ACTIVE: ContextVar[Adapter | None] = ContextVar("active_adapter", default=None)


def with_adapter(model: Any, config: ModelConfig, given: Path | None, seed: int) -> Any:
    """A `given` adapter decides the rank and the layers. Its weights are not loaded here."""
    settings = _settings_in(given) if given else _new_settings(model, config)
    torch.default_generator.manual_seed(seed)  # PEFT initialises on the CPU
    try:
        adapted = get_peft_model(model, settings)
        patch_lora_layers(adapted)
        if not isinstance(model.get_output_embeddings(), torch.nn.Linear):
            raise ValueError("The output head cannot take an adapter.")
    except ValueError as error:
        remedy = _merge_first(given) if given else "Set model.lora_layers to other layers."
        raise ClawError(f"LoRA cannot be added: {first_line(error)} {remedy}") from error
    return adapted.eval()  # dropout would make the learner disagree with the sampler


def _new_settings(model: Any, config: ModelConfig) -> LoraConfig:
    names = [f".{name}" for name, _ in model.named_modules()]
    if unknown := [layer for layer in config.lora_layers if not any(name.endswith(f".{layer}") for name in names)]:
        raise ClawError(f"The model has no layer '{unknown[0]}'. Remove it from model.lora_layers.")
    layers = config.lora_layers or _usual_layers(model)
    return LoraConfig(task_type="CAUSAL_LM", r=config.lora_rank, lora_alpha=config.lora_alpha, target_modules=layers)


def _usual_layers(model: Any) -> str | list[str]:
    """Every linear layer that PEFT can adapt as such, but the head."""
    has_experts = any("experts" in name and weight.dim() == 3 for name, weight in model.named_parameters())
    left_out = EXPERT_NAMES * has_experts + ("out_proj",) * (model.config.model_type in MAMBAS)
    linear, head = (torch.nn.Linear, transformers.Conv1D), model.get_output_embeddings()
    names = [name for name, layer in model.named_modules() if isinstance(layer, linear) and layer is not head]
    return [name for name in names if name.rpartition(".")[2] not in left_out] if left_out else "all-linear"


def _settings_in(folder: Path) -> LoraConfig:
    stored = adapter_settings(folder)
    odd = [key for key in NOT_PLAIN if stored.get(key)]
    odd += [key for key, plain in {"peft_type": "LORA", "bias": "none"}.items() if stored.get(key, plain) != plain]
    if odd:
        raise ClawError(f"The adapter is no plain LoRA: it has {odd[0]}={stored[odd[0]]}. {_merge_first(folder)}")
    settings = LoraConfig.from_pretrained(str(folder))
    settings.inference_mode, settings.task_type, settings.base_model_name_or_path = False, "CAUSAL_LM", None
    return settings


def _merge_first(folder: Path) -> str:
    return f"Merge {folder} into its model with PEFT's merge_and_unload, or use model.tuning=full."


def keep_unpacked(weight: Any) -> None:
    """Marks a frozen weight whose memory comes and goes, or is overwritten, so that no copy of it is kept."""
    weight.unpacked = True


class Projection:
    """A linear layer over a matrix of rows, with its weight prepacked in 16 bits where that is lossless.

    CPU decoding is limited by memory bandwidth, and BLAS repacks the weight on each call. Packing once in 16 bits
    halves the bytes read. The arithmetic stays in 32 bits.
    """

    def __init__(self, layer: nn.Linear) -> None:
        self.weight, self.bias, self.packed = layer.weight, layer.bias, None
        frozen = not (self.weight.requires_grad or hasattr(self.weight, "unpacked"))
        if frozen and self.weight.is_cpu and self.weight.dtype == torch.float32 and _fits_16_bits(self.weight):
            with suppress(AttributeError, RuntimeError):  # the kernels are for x86 only
                self.packed = torch.ops.quantized.linear_prepack_fp16(self.weight, self.bias)

    def __call__(self, rows: Tensor) -> Tensor:
        if self.packed is None:
            return nn.functional.linear(rows, self.weight, self.bias)
        if rows.requires_grad:
            return _PackedProduct.apply(rows, self)
        return torch.ops.quantized.linear_dynamic_fp16.default(rows, self.packed)


class _PackedProduct(torch.autograd.Function):
    """Adds a backward pass to the packed matrix product, which its kernel lacks."""

    @staticmethod
    def forward(context: Any, rows: Tensor, projection: Projection) -> Tensor:
        context.weight = projection.weight
        return projection(rows.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.weight, None


def _fits_16_bits(weight: Tensor) -> bool:
    return all((rows.half() - rows).abs().max() <= HALF_ROUNDING for rows in weight.split(4096))


@contextmanager
def use_adapter(adapter: Adapter) -> Iterator[None]:
    """Makes models in this thread use `adapter` instead of the weights that are being trained."""
    token = _ACTIVE.set(adapter)
    try:
        yield
    finally:
        _ACTIVE.reset(token)


def copy_adapter(model: Any) -> Adapter:
    return {layer: (down.detach().clone(), up.detach().clone()) for layer, down, up in _lora_layers(model)}


def patch_lora_layers(model: Any) -> None:
    for layer, down, up in _lora_layers(model):
        frozen = Projection(layer.base_layer) if type(layer.base_layer) is nn.Linear else layer.base_layer
        layer.forward = partial(_lora_forward, layer, frozen, (down, up))


def _lora_layers(model: Any) -> Iterator[tuple[Any, Tensor, Tensor]]:
    for layer in model.modules():
        if type(layer) is lora.Linear:
            yield layer, layer.lora_A["default"].weight, layer.lora_B["default"].weight
        elif isinstance(layer, lora.LoraLayer):
            raise ValueError(f"{type(layer.base_layer).__name__} is not a linear layer.")


def _lora_forward(layer: Any, frozen: Callable[[Tensor], Tensor], own: tuple[Tensor, Tensor], inputs: Tensor) -> Tensor:
    rows, active = inputs.flatten(0, -2), _ACTIVE.get()
    outputs = frozen(rows)
    if active is None or layer in active:
        down, up = own if active is None else active[layer]
        narrow = nn.functional.linear(rows, down.to(rows.dtype))
        outputs.addmm_(narrow, up.to(rows.dtype).T, alpha=layer.scaling["default"])
    return outputs.view(*inputs.shape[:-1], -1)

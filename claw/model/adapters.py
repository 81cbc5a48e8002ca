"""Puts a LoRA adapter on a model: a new one, or the one that came with it."""

from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model

from claw.config.schema import ModelConfig
from claw.errors import ClawError, first_line
from claw.model.lora import patch_lora_layers
from claw.model.paths import adapter_settings

# In a mixture of experts, PEFT takes these names for the experts' own stacked weights, which are no linear layers.
EXPERT_NAMES = ("gate", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")
MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")  # PEFT refuses their out_proj
# An adapter with one of these is more than two matrices on a linear layer.
NOT_PLAIN = (
    *("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "target_parameters"),
    *("layer_replication", "alora_invocation_tokens"),
)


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

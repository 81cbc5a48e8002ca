"""Loads a model, adds its adapter, and finds out by trial whether a token tree fits it."""

import logging
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model

from claw.config.schema import HardwareConfig, ModelConfig, Tuning
from claw.errors import ClawError, first_line
from claw.model import attention
from claw.model.files import load_architecture, load_model, load_tokenizer
from claw.model.layers import take_over
from claw.model.network import Network
from claw.model.row_trunk import RowTrunk
from claw.model.template import Template
from claw.model.tree_trunk import TreeTrunk
from claw.model.trunk import Trunk
from claw.model.whole import Weights, WholeNetwork

log = logging.getLogger(__name__)


def load_template(config: ModelConfig) -> Template:
    architecture, tokenizer = load_architecture(config.path), load_tokenizer(config.path)
    try:
        generation = transformers.GenerationConfig.from_pretrained(config.path)
    except OSError:
        generation = transformers.GenerationConfig.from_model_config(architecture)
    ends = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    return Template(tokenizer, {tokenizer.eos_token_id, *ends} - {None}, config.template_args)


def load_network(config: ModelConfig, hardware: HardwareConfig, seed: int | None) -> Network:
    """With a `seed` for its adapter, the model can be trained. Without, it is frozen."""
    if hardware.device != "cpu" and not torch.cuda.is_available():
        raise ClawError(f"{config.path} is to be loaded on a CUDA GPU, and torch finds none here. Use hardware=cpu.")
    full = seed is not None and config.tuning is Tuning.full

    def load(trainable: bool, weights: Weights | None = None) -> tuple[Any, Trunk]:
        model = load_model(config.path, getattr(torch, hardware.dtype))
        if weights is not None:
            model.load_state_dict(weights)
        model.to(hardware.device).requires_grad_(trainable)
        return model, _choose_trunk(model.eval(), hardware.micro_batch_tokens)

    model, trunk = load(full)
    context = context_tokens(model.config, config)
    if full:
        return WholeNetwork(model, trunk, context, lambda weights: Network(*load(False, weights), context))
    return Network(model if seed is None else _with_adapter(model, config, seed), trunk, context)


def context_tokens(architecture: Any, config: ModelConfig) -> int:
    own_limit = getattr(architecture.get_text_config(), "max_position_embeddings", None)
    return min(config.context_tokens, own_limit or config.context_tokens)


def _with_adapter(model: Any, config: ModelConfig, seed: int) -> Any:
    names = [f".{name}" for name, _ in model.named_modules()]
    if unknown := [layer for layer in config.lora_layers if not any(name.endswith(f".{layer}") for name in names)]:
        raise ClawError(f"The model has no layer '{unknown[0]}'. Remove it from model.lora_layers.")
    torch.manual_seed(seed)
    settings = LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora_rank,
        lora_alpha=config.lora_alpha,
        target_modules=config.lora_layers or "all-linear",
    )
    try:
        adapted = get_peft_model(model, settings)
        take_over(adapted)
    except ValueError as error:
        raise ClawError(f"LoRA cannot be added: {first_line(error)} Set model.lora_layers.") from error
    if not isinstance(model.get_output_embeddings(), torch.nn.Linear):
        raise ClawError("The output head cannot take an adapter. Remove it from model.lora_layers.")
    return adapted.eval()  # dropout would part the learner from the sampler


def _choose_trunk(model: Any, chunk_tokens: int) -> Trunk:
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or [])
    windowed = getattr(config, "sliding_window", None) and not kinds
    # A short trial cannot show a window, a cap on large scores, or positions that are scaled by a batch's length.
    scaled = (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope")
    capped = getattr(config, "attn_logit_softcapping", None)
    if kinds <= {"full_attention"} and not (windowed or scaled or capped) and model.is_backend_compatible():
        own_attention = model.config._attn_implementation
        trunk = TreeTrunk(model, chunk_tokens)
        if _agrees(model, trunk):
            return trunk
        model.set_attn_implementation(own_attention)
    log.warning(
        "A token tree does not fit %s models: each branch gets its own row, which is slower.", config.model_type
    )
    return RowTrunk(model)


@torch.no_grad()
def _agrees(model: Any, trunk: TreeTrunk) -> bool:
    """Switches the model to tree attention. Does a forked tree then give the logits of its separate branches?"""
    branches = [[5, 6, 7, 8], [5, 6, 9, 10]]
    expected = model(input_ids=torch.tensor(branches, device=model.device)).logits[:, -1].float()
    model.set_attn_implementation(attention.IMPLEMENTATION)
    cache = trunk.new_cache()
    try:
        found = trunk.logits(cache.states([cache.add(branch) for branch in branches]), None).float()
    except (TypeError, AttributeError, RuntimeError):
        return False
    tolerance = 1e-4 if model.dtype == torch.float32 else 5e-2
    return found.shape == expected.shape and bool((found - expected).norm() <= tolerance * expected.norm())

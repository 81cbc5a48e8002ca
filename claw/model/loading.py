"""Loads a model, adds its adapter, and finds out by trial whether a token tree fits it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model

from claw.config.schema import HardwareConfig, ModelConfig
from claw.errors import ClawError, first_line
from claw.model import attention
from claw.model.layers import take_over
from claw.model.network import Network
from claw.model.row_trunk import RowTrunk
from claw.model.template import Template
from claw.model.tree_trunk import TreeTrunk
from claw.model.trunk import Trunk

log = logging.getLogger(__name__)


def load_template(config: ModelConfig) -> Template:
    with explained(config.path):
        architecture = transformers.AutoConfig.from_pretrained(config.path, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(config.path, trust_remote_code=False)
    try:
        generation = transformers.GenerationConfig.from_pretrained(config.path)
    except OSError:
        generation = transformers.GenerationConfig.from_model_config(architecture)
    ends = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    return Template(tokenizer, {tokenizer.eos_token_id, *ends} - {None}, config.template_args)


def load_network(config: ModelConfig, hardware: HardwareConfig, adapter_seed: int | None) -> Network:
    """With `adapter_seed`, the model gets a fresh adapter. Without, it is frozen."""
    with explained(config.path):
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            config.path, dtype=getattr(torch, hardware.dtype), trust_remote_code=False
        )
    model.to(hardware.device).requires_grad_(False)
    trunk = _choose_trunk(model.eval(), hardware.micro_batch_tokens)
    own_limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or config.context_tokens
    if adapter_seed is not None:
        model = _with_adapter(model, config, adapter_seed)
    return Network(model, trunk, min(config.context_tokens, own_limit))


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


@contextmanager
def explained(path: str) -> Iterator[None]:
    if path.startswith(("/", ".", "~")) and not Path(path).is_dir():
        raise ClawError(f"There is no folder {path}. Give a model's name on the Hugging Face hub or its folder.")
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError) as error:
        raise ClawError(
            f"Cannot load the model '{path}'. Give a causal language model's name on the Hugging Face hub or its "
            f"folder; a private or gated one needs `hf auth login`. ({first_line(error)[:160]})"
        ) from error

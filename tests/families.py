"""A tiny random model of each family, in the layout of its published checkpoints, with its real chat template."""

import torch
import transformers

from chat_templates import end_ids, family_tokenizer
from tiny import HEADS, SHAPE

DENSE = SHAPE | HEADS
EXPERTS = {"num_experts_per_tok": 2}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
TOWER |= {"image_size": 16, "patch_size": 8}
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
GRANITE = SHAPE | {"num_attention_heads": 4, "num_key_value_heads": 2, "shared_intermediate_size": 48}
GRANITE |= {"logits_scaling": 4, "embedding_multiplier": 12, "residual_multiplier": 0.3, "attention_multiplier": 0.1}
GRANITE |= {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 16, "tie_word_embeddings": True}
DELTA_NET = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
CONVOLUTIONS = {"layer_types": ["conv", "full_attention"], "conv_dim": 32, "block_dim": 32}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 3, "long_factor": [1.0, 4.0, 16.0]}
LONG_ROPE |= {"partial_rotary_factor": 0.75, "rope_theta": 100.0}

# name -> its template, the model's type, its settings, and those of its vision tower
FAMILIES = {
    "llama3": ("llama3", "llama", DENSE, None),
    "qwen2_5": ("qwen2_5", "qwen2", DENSE, None),
    "qwen3": ("qwen3", "qwen3", DENSE, None),
    "qwen3_moe": ("qwen3", "qwen3_moe", DENSE | EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16}, None),
    "qwen3_5": ("qwen3_5", "qwen3_5", DENSE | DELTA_NET, {"depth": 1, "hidden_size": 16, "num_heads": 2}),
    "gemma3_text": ("gemma3", "gemma3_text", DENSE | WINDOWS, None),
    "gemma3": ("gemma3", "gemma3", DENSE | WINDOWS, TOWER),
    "mistral": ("mistral", "mistral", DENSE | {"sliding_window": 6}, None),
    "mistral3": ("mistral3", "mistral3", DENSE | {"model_type": "ministral3"}, TOWER),
    "granite4": (
        "granite4",
        "granitemoehybrid",
        GRANITE | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"},
        None,
    ),
    "granite4_hybrid": (
        "granite4",
        "granitemoehybrid",
        GRANITE | EXPERTS | {"layer_types": ["mamba", "attention"], "num_local_experts": 4},
        None,
    ),
    "phi4_mini": (
        "phi4_mini",
        "phi3",
        SHAPE
        | {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_parameters": LONG_ROPE}
        | {"original_max_position_embeddings": 8, "max_position_embeddings": 4096, "sliding_window": 262_144},
        None,
    ),
    "lfm2": ("lfm2", "lfm2", DENSE | CONVOLUTIONS, None),
    "gpt_oss": ("gpt_oss", "gpt_oss", DENSE | WINDOWS | EXPERTS | {"num_local_experts": 4}, None),
}
IN_ROWS = ("qwen3_5", "granite4_hybrid", "lfm2")


def make_family(folder, name, **changes):
    template, model_type, settings, tower = FAMILIES[name]
    tokenizer = family_tokenizer(template)
    tokenizer.save_pretrained(folder)
    special = {"eos_token_id": end_ids(template, tokenizer), "bos_token_id": None, "pad_token_id": None}
    text = {"vocab_size": len(tokenizer), "initializer_range": 0.15} | special | settings | changes
    whole = {"text_config": text, "vision_config": tower, "initializer_range": 0.15} if tower else text
    config = transformers.AutoConfig.for_model(model_type, **whole)
    torch.manual_seed(0)
    kind = transformers.AutoModelForImageTextToText if tower else transformers.AutoModelForCausalLM
    kind.from_config(config).save_pretrained(folder)
    return str(folder)

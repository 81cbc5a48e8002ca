"""Times the `group` step on a Granite and on a Llama of the same shape, both with random weights."""

import argparse
import json
import tempfile
from statistics import median

import torch
import transformers

from bench.claw_side import measure
from bench.workloads import MODEL

SHAPE = {"vocab_size": 100_352, "hidden_size": 1024, "intermediate_size": 2048, "tie_word_embeddings": True}
SHAPE |= {"num_attention_heads": 16, "num_key_value_heads": 4}  # those of Granite 4.0 350M
GRANITE = {"shared_intermediate_size": 2048, "num_local_experts": 0, "position_embedding_type": "rope"}
GRANITE |= {"logits_scaling": 4, "embedding_multiplier": 12, "residual_multiplier": 0.263}


def seconds(model_type: str, settings: dict[str, object], steps: int) -> list[float]:
    """Without the first step, which warms up."""
    config = transformers.AutoConfig.for_model(model_type, **SHAPE, **settings)
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        return measure("group", steps + 1, model=folder)["seconds"][1:]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/benchmark-families", description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--layers", type=int, default=28)
    options = parser.parse_args()
    depth = {"num_hidden_layers": options.layers}
    llama = seconds("llama", depth, options.steps)
    granite = seconds(
        "granitemoehybrid", depth | GRANITE | {"layer_types": ["attention"] * options.layers}, options.steps
    )
    print(
        json.dumps({"llama": llama, "granite": granite, "ratio": round(median(granite) / median(llama), 2)}, indent=2)
    )

"""Tiny models that see, with their families' real chat templates, and pictures to show them."""

import base64
import io

import numpy
import torch
import transformers
from PIL import Image

import tiny
from chat_templates import real_template
from claw.pictures import Picture

SMOL = ["<image>", "<fake_token_around_image>", "<global-img>", "<|im_start|>", "<end_of_utterance>"]
QWEN = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>", "<|im_start|>", "<|im_end|>"]
SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIGLIP |= {"image_size": 64, "patch_size": 8}
QWEN_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4, "spatial_merge_size": 2, "temporal_patch_size": 2}
WIDTHS = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
# model type -> its template, and its tower
FAMILIES = {
    "idefics3": ("smolvlm", SIGLIP),
    "smolvlm": ("smolvlm_v2", SIGLIP),
    "qwen2_vl": ("qwen2_5_vl", QWEN_TOWER | {"embed_dim": 16, "hidden_size": 32}),
    "qwen2_5_vl": ("qwen2_5_vl", QWEN_TOWER | WIDTHS | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": ("qwen3_vl", QWEN_TOWER | WIDTHS | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}),
}


def make_seeing_model(folder, family="idefics3"):
    (template, tower), is_qwen = FAMILIES[family], family.startswith("qwen")
    tokenizer, special = tiny.make_tokenizer(), QWEN if is_qwen else SMOL
    tokenizer.add_special_tokens({"extra_special_tokens": special, "eos_token": special[-1]})
    tokenizer.chat_template = real_template(template)
    tokenizer.save_pretrained(folder)
    ids = tokenizer.convert_tokens_to_ids(special)
    text = tiny.SHAPE | tiny.HEADS | {"vocab_size": len(tokenizer), "initializer_range": 0.15}
    text |= {"eos_token_id": ids[-1], "bos_token_id": None, "pad_token_id": None}
    if is_qwen:
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        names = "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"
        own = dict(zip(names, ids, strict=False))
        processor = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=4096)
    else:
        own = {"image_token_id": ids[0], "scale_factor": 2, "pad_token_id": None}
        kind = transformers.Idefics3ImageProcessorPil if family == "idefics3" else transformers.SmolVLMImageProcessorPil
        processor = kind(max_image_size={"longest_edge": 64})
    processor.save_pretrained(folder)
    tower = tower | {"initializer_range": 0.15}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=tower, **own)
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return str(folder)


def png(seed=0, size=(32, 32), kind="PNG"):
    pixels = numpy.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype="uint8")
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def showing(*parts):
    """A user's message of texts and picture files."""
    pieces = [Picture(part) if isinstance(part, bytes) else part for part in parts]
    return {"role": "user", "content": "".join(pieces), "pictures": [one for one in pieces if isinstance(one, Picture)]}


def stock_logprobs(model, template, prompt, completion):
    """By the model's own forward pass, which runs the tower and finds the positions itself."""
    ids = torch.tensor([template.plain_ids(prompt.ids + completion.ids)])
    pixels = [template.vision.pixels(token.picture) for token in prompt.ids if token < 0 and token.index == 0]
    inputs = {name: torch.cat([one[name] for one in pixels], int(pixels[0][name].dim() > 3)) for name in pixels[0]}
    if template.vision.has_grid_positions:
        inputs["mm_token_type_ids"] = (ids == template.vision.placeholder_id).int()
    logits = model(input_ids=ids, **inputs).logits[0, len(prompt.ids) - 1 : -1]
    return logits.log_softmax(-1)[range(len(completion.ids)), list(completion.ids)]

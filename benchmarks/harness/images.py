"""A shape of the Qwen3.5 family with a random vision encoder, and random pictures for it."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from harness import Row
from harness.random_tensors import Tensor

IMAGE_SIDE = 1024
QUESTION = "what is in this picture"
# These are the config's fields for the last token ids, and the names of those tokens.
SPECIAL_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
# This is what the chat template makes of an image and the question.
PROMPT = f"user: <|vision_start|><|image_pad|><|vision_end|>{QUESTION}\nassistant:"
IMAGE_PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 256**2, "longest_edge": IMAGE_SIDE**2},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def has_encoder(config: Row) -> bool:
    return "image_token_id" in config


def with_encoder(config: Row, vocabulary_size: int) -> Row:
    first = vocabulary_size - len(SPECIAL_TOKENS)
    return config | {field: first + index for index, field in enumerate(SPECIAL_TOKENS)}


def encoder_tensors(config: Row) -> Iterator[Tensor]:
    import torch
    from transformers import AutoConfig, AutoModel

    with torch.device("meta"):
        encoder = AutoModel.from_config(AutoConfig.for_model(**copy.deepcopy(config)).vision_config)
    for name, weight in encoder.named_parameters():
        is_gain = "norm" in name and name.endswith("weight")
        yield Tensor(f"model.visual.{name}", tuple(weight.shape), "BF16", (int(is_gain), 0.02))


def write_processor(folder: Path) -> None:
    """Add the special tokens to the folder's tokenizer, which must have left room for them."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "preprocessor_config.json").write_text(json.dumps(IMAGE_PROCESSOR))


def random_picture(seed: list[int], side: int) -> Any:
    from PIL import Image

    pixels = np.random.default_rng(seed).integers(256, size=(side, side, 3), dtype=np.uint8)
    return Image.fromarray(pixels)

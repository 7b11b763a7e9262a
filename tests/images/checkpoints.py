"""Tiny random models that take images, with a tokenizer, a chat template and an image processor."""

from copy import deepcopy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.checkpoints import EXPERTS, GEMMA, GEMMA4, HYBRID, LLAMA

SPECIAL = ["<pad>", "<|im_start|>", "<|im_end|>", "<image>", "<start>", "<end>"]
SPECIAL += ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
IMAGE, START, END = 3, 4, 5
VOCABULARY = 272
# In an answer, an image token would make transformers look for a further image.
GREEDY = {"temperature": 0, "logit_bias": {IMAGE: -100}}
TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
TEXT["max_position_embeddings"] = 1024

MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [6, 3, 3]}
QWEN_TEXT = LLAMA | {"head_dim": 24, "num_hidden_layers": 3, "rope_parameters": MROPE}
HYBRID_TEXT = HYBRID | {"rope_parameters": MROPE | {"partial_rotary_factor": 0.75}}
QWEN_VISION = {"depth": 3, "hidden_size": 48, "intermediate_size": 80, "num_heads": 2}
QWEN_VISION |= {"patch_size": 4, "out_hidden_size": 64, "num_position_embeddings": 25}
DEEPSTACK = QWEN_VISION | {"deepstack_visual_indexes": [0, 1]}
VIT = {"num_hidden_layers": 2, "hidden_size": 48, "intermediate_size": 80}
VIT |= {"num_attention_heads": 2, "patch_size": 4}
GEMMA4_VISION = VIT | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 256}
GEMMA4_TEXT = GEMMA4 | {"vocab_size_per_layer_input": VOCABULARY}
QWEN_IDS = {"image_token_id": IMAGE, "vision_start_token_id": START, "vision_end_token_id": END}
GEMMA3_IDS = {"image_token_index": IMAGE, "boi_token_index": START, "eoi_token_index": END}
GEMMA4_IDS = {"image_token_id": IMAGE, "boi_token_id": START, "eoi_token_id": END}
# Each case has its model type, its text config, its vision config and its other fields.
CASES = {
    "idefics3": (
        "idefics3",
        LLAMA | {"model_type": "llama"},
        VIT | {"image_size": 32},
        {"image_token_id": IMAGE, "scale_factor": 2, "pad_token_id": 0},
    ),
    "qwen3_vl": ("qwen3_vl", QWEN_TEXT, DEEPSTACK, QWEN_IDS),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        QWEN_TEXT | EXPERTS | {"moe_intermediate_size": 48},
        DEEPSTACK,
        QWEN_IDS,
    ),
    "qwen3_5": ("qwen3_5", HYBRID_TEXT, QWEN_VISION, QWEN_IDS),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        HYBRID_TEXT | EXPERTS | {"shared_expert_intermediate_size": 48},
        QWEN_VISION,
        QWEN_IDS,
    ),
    "gemma3": (
        "gemma3",
        GEMMA | {"query_pre_attn_scalar": 81},
        VIT | {"image_size": 48, "vision_use_head": False},
        GEMMA3_IDS | {"mm_tokens_per_image": 36},
    ),
    "gemma4-small": (
        "gemma4",
        GEMMA4_TEXT | {"num_kv_shared_layers": 2},
        GEMMA4_VISION | {"use_clipped_linears": True},
        GEMMA4_IDS,
    ),
    "gemma4-large": (
        "gemma4",
        GEMMA4_TEXT | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        GEMMA4_VISION | {"standardize": True},
        GEMMA4_IDS,
    ),
}


def image_processor(case):
    match CASES[case][0]:
        case "idefics3":
            return transformers.Idefics3ImageProcessorPil(
                size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
            )
        case "gemma3":
            return transformers.Gemma3ImageProcessorPil(size={"height": 48, "width": 48})
        case "gemma4":
            return transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    size = {"shortest_edge": 16 * 16, "longest_edge": 96 * 96}
    return transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size)


def chat_template(case):
    markers = {"idefics3": "<image>", "gemma3": "<start>", "gemma4": "<image>"}
    marker = markers.get(CASES[case][0], "<start><image><end>")
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}" + marker + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}"
        "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def tokenizer(case):
    """It has a token for each byte, and one for two line ends."""
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template(case))


def tiny_model(case):
    """Every weight is random and large enough to matter."""
    torch.manual_seed(0)
    model_type, text, vision, others = deepcopy(CASES[case])
    config = AutoConfig.for_model(
        model_type, text_config=text | TEXT, vision_config=vision, **others
    )
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data.normal_(1 if is_gain else 0, 0.15)
        if name.endswith("k_norm.weight") and model_type == "gemma4":  # Nothing else scales scores.
            parameter.data *= len(parameter) ** -0.5
        elif is_gain and "qwen3_5" in case and "visual" not in name and "linear_attn" not in name:
            parameter.data -= 1  # These gains are one more than their weights.
    for name, buffer in model.named_buffers():
        if name.endswith(("_min", "std_bias")):
            buffer.uniform_(-2, -1)
        elif name.endswith(("_max", "std_scale")):
            buffer.uniform_(1, 2)
    return model


def save(case, model, folder):
    for part in model, tokenizer(case), image_processor(case):
        part.save_pretrained(folder)
    return folder


@torch.no_grad()
def logits_of(case, model, tokens, pictures):
    """Run transformers on our token ids, with the pictures from its own image processor."""
    inputs = {"input_ids": torch.tensor([list(tokens)])}
    if pictures:
        nested = [pictures] if case == "idefics3" else pictures
        inputs |= image_processor(case)(nested, return_tensors="pt")
        for unused in "num_crops", "num_soft_tokens_per_image":
            inputs.pop(unused, None)
        if case != "idefics3":
            name = "token_type_ids" if case == "gemma3" else "mm_token_type_ids"
            inputs[name] = (inputs["input_ids"] == IMAGE).long()
    return model(**inputs, use_cache=False).logits[0].numpy()

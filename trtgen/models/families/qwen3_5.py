"""Qwen3.5: most layers are Gated DeltaNet (linear attention), and the others gated attention.

Of a checkpoint that also takes images, this is the text model. A token of text has the same
position on all three axes of M-RoPE, which makes it the usual RoPE.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.models.config import Delta, ModelConfig
from trtgen.models.families import gemma3, llama, qwen3
from trtgen.models.family import HfConfig, in_layer, require, unsupported, with_layers
from trtgen.models.rope import read_rope

DELTA = in_layer(
    {
        "qkv": ["linear_attn.in_proj_qkv", "linear_attn.in_proj_z"],
        "convolution": ["linear_attn.conv1d"],
        "delta_gates": ["linear_attn.in_proj_b", "linear_attn.in_proj_a"],
        "decay.weight": ["linear_attn.A_log"],
        "decay.bias": ["linear_attn.dt_bias"],
        "delta_norm": ["linear_attn.norm"],
        "out": ["linear_attn.out_proj"],
    }
)


def describe(hf_config: HfConfig, **differences: Any) -> ModelConfig:
    text = hf_config.get_text_config()
    require(text, "attn_output_gate", True)
    # These name the activations of the convolution and of the delta rule's gate.
    for field in "hidden_act", "output_gate_type":
        require(text, field, "silu", "swish")
    if not set(text.layer_types) <= {"linear_attention", "full_attention"}:
        raise unsupported("layer_types", text.layer_types)
    if text.linear_num_value_heads % text.linear_num_key_heads:
        raise unsupported("linear_num_value_heads", text.linear_num_value_heads)
    delta = Delta(
        key_heads=text.linear_num_key_heads,
        value_heads=text.linear_num_value_heads,
        key_dim=text.linear_key_head_dim,
        value_dim=text.linear_value_head_dim,
        taps=text.linear_conv_kernel_dim,
    )
    recurrent = [kind == "linear_attention" for kind in text.layer_types]
    config = llama.like_llama(
        text,
        read_rope(text, partial=True),
        tied=hf_config.tie_word_embeddings or text.tie_word_embeddings,
        norm_gain="one_plus_weight",
        qk_norm=True,
        output_gate=True,
        delta=delta if any(recurrent) else None,
        **differences,
    )
    bias = [text.attention_bias and not is_recurrent for is_recurrent in recurrent]
    return with_layers(config, recurrent=recurrent, qkv_bias=bias, out_bias=bias)


def arrange(name: str, tensor: NDArray[Any], config: ModelConfig) -> NDArray[Any]:
    """Reorder a weight into our layout.

    The checkpoint has each head's gate after its query. We put all gates after the values.
    """
    if ".convolution." in name:
        return tensor.squeeze(1).T
    if ".qkv." not in name or config.layer(int(name.split(".")[1])).recurrent:
        return tensor
    both, rest = np.split(np.arange(len(tensor)), [2 * config.heads * config.head_dim])
    queries, gates = both.reshape(config.heads, 2, config.head_dim).swapaxes(0, 1)
    rows: NDArray[np.intp] = np.concatenate([*queries, rest, *gates])
    return tensor[rows]


FAMILY = replace(
    qwen3.FAMILY,
    architectures=(
        *("Qwen3_5ForCausalLM", "Qwen3_5TextModel"),
        *("Qwen3_5ForConditionalGeneration", "Qwen3_5Model"),
    ),
    describe=describe,
    arrange=arrange,
    dtype="bfloat16",  # The model was trained in BF16, and FP16 is untested with real weights.
    prefixes=gemma3.FAMILY.prefixes,
    of_layer=lambda layer: DELTA if layer.recurrent else {},
    other_modules=("visual", "mtp"),
)

"""Llama, and the models that share its architecture, such as SmolLM2 and TinyLlama."""

from trtgen.models.family import Config, Family, activation, refuse
from trtgen.models.rope import read_rope
from trtgen.models.spec import Spec


def describe(config: Config) -> Spec:
    refuse(config, "sliding_window", "attention_chunk_size", "rope_interleaved")
    rope = read_rope(config, config.head_dim)
    return Spec(
        vocabulary=config.vocab_size,
        max_positions=rope.max_positions,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        norm="rms",
        norm_epsilon=config.rms_norm_eps,
        activation=activation(config, "hidden_act"),
        gated=True,
        attention_scales=[config.head_dim**-0.5] * config.num_hidden_layers,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        tied=config.tie_word_embeddings,
        rope_frequencies=rope.frequencies,
        rope_amplitude=rope.amplitude,
    )


FAMILY = Family(
    architectures=("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"),
    describe=describe,
    prefix="model.",
    modules={
        "embedding": ["embed_tokens"],
        "layers.{}.attention_norm": ["layers.{}.input_layernorm"],
        "layers.{}.qkv": [f"layers.{{}}.self_attn.{part}_proj" for part in "qkv"],
        "layers.{}.out": ["layers.{}.self_attn.o_proj"],
        "layers.{}.mlp_norm": ["layers.{}.post_attention_layernorm"],
        "layers.{}.gate": ["layers.{}.mlp.gate_proj"],
        "layers.{}.up": ["layers.{}.mlp.up_proj"],
        "layers.{}.down": ["layers.{}.mlp.down_proj"],
        "final_norm": ["norm"],
        "head": ["lm_head"],
    },
)

"""Tiny configs for the options of the families that have arithmetic of their own."""

from tests.checkpoints import SPECIAL_CONFIGS
from tests.models.comparing import TRAINED

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, **TRAINED}
OTHERWISE = {"attention_bias": True, "tie_word_embeddings": True, "rms_norm_eps": 0.1}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "moe_intermediate_size": 32}
GEMMA4_LARGE = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
GEMMA4_LARGE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_LARGE |= {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL]}
PROPORTIONAL = {"rope_type": "proportional", "rope_theta": 50.0, "factor": 2.0}
VARIANTS = {family: (family, {}) for family in SPECIAL_CONFIGS} | {
    "qwen3_moe-dense-layers": (
        "qwen3_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
        | {"norm_topk_prob": False},
    ),
    "qwen3_moe-sliding": (
        "qwen3_moe",
        OTHERWISE | {"use_sliding_window": True, "sliding_window": 20, "hidden_act": "gelu"},
    ),
    "qwen3_moe-no-experts": ("qwen3_moe", {"num_experts": 0}),
    "mixtral-one-expert": (
        "mixtral",
        {"num_experts_per_tok": 1, "sliding_window": 70, "head_dim": 8, "router_jitter_noise": 0.5},
    ),
    "gpt_oss-bare": (
        "gpt_oss",
        OTHERWISE | {"attention_bias": False, "layer_types": [FULL, SLIDING], "hidden_act": "relu"},
    ),
    "qwen3_5-attention-first": (
        "qwen3_5_text",
        OTHERWISE
        | {"num_hidden_layers": 3, "layer_types": [FULL, LINEAR, LINEAR]}
        | {"linear_conv_kernel_dim": 3, "linear_num_value_heads": 2, "linear_value_head_dim": 8}
        | {"rope_parameters": YARN | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}},
    ),
    "qwen3_5-no-delta": ("qwen3_5_text", {"layer_types": [FULL, FULL]}),
    "gemma4-experts": ("gemma4_text", GEMMA4_LARGE | GEMMA4_EXPERTS | {"top_k_experts": 3}),
    "gemma4-untied": (
        "gemma4_text",
        OTHERWISE
        | {"tie_word_embeddings": False, "final_logit_softcapping": None}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_activation": "silu"}
        | {"use_double_wide_mlp": False, "use_bidirectional_attention": "vision"}
        | {"num_hidden_layers": 5, "layer_types": [FULL, SLIDING, SLIDING, SLIDING, FULL]}
        | {"rope_parameters": {FULL: PROPORTIONAL | {"partial_rotary_factor": 0.5}, SLIDING: YARN}},
    ),
    "gemma4-all-full": ("gemma4_text", {"layer_types": [FULL] * 4}),
    "olmo2-biases": ("olmo2", OTHERWISE | {"num_key_value_heads": 4, "rope_parameters": YARN}),
    "olmo3-unscaled": ("olmo3", OTHERWISE | {"rope_scaling": None, "sliding_window": 70}),
}

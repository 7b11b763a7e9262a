"""Random LoRA adapters on all matrices of a model with Llama's layout."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from harness import Row

RANK = 16
ADAPTER_CONFIG = "adapter_config.json"


def matrix_shapes(config: Row) -> dict[str, tuple[int, int]]:
    """Return the outputs and inputs of each matrix of a layer, given the model's config.json."""
    hidden = config["hidden_size"]
    num_heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // num_heads
    kv_width = config["num_key_value_heads"] * head_dim
    intermediate = config["intermediate_size"]
    return {
        "self_attn.q_proj": (num_heads * head_dim, hidden),
        "self_attn.k_proj": (kv_width, hidden),
        "self_attn.v_proj": (kv_width, hidden),
        "self_attn.o_proj": (hidden, num_heads * head_dim),
        "mlp.gate_proj": (intermediate, hidden),
        "mlp.up_proj": (intermediate, hidden),
        "mlp.down_proj": (hidden, intermediate),
    }


def num_adapter_weights(config: Row) -> int:
    return config["num_hidden_layers"] * RANK * sum(map(sum, matrix_shapes(config).values()))


def write_random_adapter(config: Row, folder: Path, seed: int) -> None:
    """Write an adapter as PEFT saves it. To save time, all its layers have the same values."""
    random = np.random.default_rng(seed)
    shapes = matrix_shapes(config)
    tensors = {}
    for module, (num_outputs, num_inputs) in shapes.items():
        for factor, shape in ("A", (RANK, num_inputs)), ("B", (num_outputs, RANK)):
            values = random.normal(scale=0.01, size=shape).astype(np.float16)
            for layer in range(config["num_hidden_layers"]):
                name = f"base_model.model.model.layers.{layer}.{module}.lora_{factor}.weight"
                tensors[name] = values
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": RANK,
        "lora_alpha": RANK,
        "bias": "none",
        "target_modules": [module.partition(".")[2] for module in shapes],
    }
    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings))  # This marks the folder as whole.

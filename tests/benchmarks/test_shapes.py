import numpy as np
import pytest

from tests.checkpoints import LLAMA
from trtgen import Generator

import page
from harness.cases import plan_for
from harness.checkpoints import find_model
from harness.random_weights import write_random_checkpoint
from harness.shapes import shape
from harness.targets import HYBRID_AND_MOE_MODELS

SHAPES = [
    "llama-8b-int4",
    "llama-8b-nvfp4",
    "llama-8b-fp8",
    *HYBRID_AND_MOE_MODELS,
    *page.FAMILIES,
    "llama-like-phi-2",
]


@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_runs_when_it_is_made_small(name, tmp_path):
    config = shape(f"{name}-4-layers")
    small = {"vocab_size": 300, "hidden_size": 128, "intermediate_size": 128, "pad_token_id": 0}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    small |= {"moe_intermediate_size": 32, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    small |= {n: v for n, v in [("num_experts", 8), ("partial_rotary_factor", 0.5)] if n in config}
    small |= {"vocab_size_per_layer_input": 300} if name.startswith("gemma4") else {}
    text = config.get("text_config")
    write_random_checkpoint(config | ({"text_config": text | small} if text else small), tmp_path)
    with Generator(tmp_path, "cpu", max_context=64) as generator:
        assert 0.01 < np.std(generator.logits([1, 2, 3])) < 1


def test_shapes_have_their_published_sizes_and_room_for_their_cases():
    billions = {"qwen3-30b-a3b": 30.5, "gpt-oss-20b": 20.9, "qwen3.5-4b": 4.2, "llama-8b-int4": 8.0}
    models = {name: find_model(name, None, "cuda") for name in billions}
    assert {name: round(m.num_parameters / 1e9, 1) for name, m in models.items()} == billions
    assert round(models["gpt-oss-20b"].weight_bytes / 1e9, 1) == 13.8
    hybrid = plan_for(models["qwen3.5-4b"], ["mixed"], 1, None)
    assert hybrid.cache_bytes > 128 * (24 * 32 * 128 * 128 * 4 + 600 * 32 * 2**10)
    windowed = find_model("olmo3-7b-6-layers", None, "cuda")
    small = windowed._replace(max_positions=384, settings={"max_context": 384, "max_batch": 1})
    assert 6 * 384 * 2**14 < plan_for(small, ["lone"], 1, None).cache_bytes < 2 * 2**30


def test_checkpoints_share_the_files_that_are_the_same(tmp_path):
    for layers in (1, 2):
        config = {"model_type": "llama", "vocab_size": 300, **LLAMA, "num_hidden_layers": layers}
        write_random_checkpoint(config, tmp_path / str(layers))
    assert sorted(p.stat().st_nlink for p in tmp_path.glob("2/*.safetensors")) == [1, 2, 2, 2, 2]

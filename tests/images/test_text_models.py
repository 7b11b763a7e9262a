"""The text models of the families that exist only with a vision encoder."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.checkpoints import logits_of, random_tokens
from tests.images import checkpoints
from trtgen import Generator
from trtgen.models.checkpoint import Checkpoint


@pytest.mark.parametrize("case", ["idefics3", "qwen3_vl", "qwen3_vl_moe"])
def test_text_agrees_with_transformers(case, tmp_path):
    model = checkpoints.tiny_model(case)
    model.save_pretrained(tmp_path)
    tokens = [token + 20 for token in random_tokens(70)]
    with Generator(tmp_path, "cpu", dtype="float32") as generator:
        np.testing.assert_allclose(generator.logits(tokens), logits_of(model, tokens), atol=1e-3)


def test_both_layouts_of_qwen3_vl_experts(tmp_path):
    model = checkpoints.tiny_model("qwen3_vl_moe")
    for name in "stored", "transposed":
        model.save_pretrained(tmp_path / name)
    path = tmp_path / "transposed" / "model.safetensors"
    tensors = load_file(path)
    experts = {n: t.swapaxes(1, 2).copy() for n, t in tensors.items() if ".experts." in n}
    save_file(tensors | experts, path)
    stored, transposed = (Checkpoint(str(tmp_path / name)) for name in ("stored", "transposed"))
    for name in "layers.0.experts_gate_up.weight", "layers.0.experts_down.weight":
        np.testing.assert_array_equal(transposed.read(name), stored.read(name))

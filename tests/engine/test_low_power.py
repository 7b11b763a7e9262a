"""The low-power lowering of one token's layer, and the GPUs and models that get it."""

import numpy as np
import onnxruntime
import pytest

from trtgen.engine.packings import rounded_packings
from trtgen.graph.builder import DTYPES
from trtgen.graph.inputs import Precision
from trtgen.graph.low_power import needs_low_power
from trtgen.graph.subgraphs import Subgraph
from trtgen.graph.writer import lower_subgraph
from trtgen.models.catalog import describe

H100_BANDWIDTH = 3.35e12
H200_BANDWIDTH = 4.8e12


def qwen2(hidden_size=4096):
    sizes = {"hidden_size": hidden_size, "intermediate_size": 64, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    return describe({"model_type": "qwen2", **sizes, **heads})[1]


@pytest.mark.parametrize("kind", ["qkv", "mlp"])
def test_both_lowerings_compute_the_same(kind):
    precision = Precision(DTYPES["float32"])
    random = np.random.default_rng(0)
    inputs = {}
    results = []
    for low_power in False, True:
        (model,), _ = lower_subgraph(qwen2(), precision, Subgraph(kind, 1, low_power=low_power))
        assert any(node.op_type == "ReduceMax" for node in model.graph.node) == low_power
        for tensor in model.graph.input:
            shape = tensor.type.tensor_type.shape
            values = random.standard_normal([dim.dim_value for dim in shape.dim], np.float32)
            inputs.setdefault(tensor.name, values)
        results += onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    fused, apart = results
    assert np.linalg.norm(apart - fused) / np.linalg.norm(fused) < 1e-5


@pytest.mark.parametrize(
    ("hidden_size", "quantize", "subgraph", "bandwidth", "expected"),
    [
        (4096, None, Subgraph("mlp", 1), H200_BANDWIDTH, True),
        (4096, None, Subgraph("mlp", 1), H100_BANDWIDTH, False),
        (2048, None, Subgraph("mlp", 1), H200_BANDWIDTH, False),
        (4096, "int8", Subgraph("mlp", 1), H200_BANDWIDTH, False),
        (4096, None, Subgraph("mlp", 8), H200_BANDWIDTH, False),
        (4096, None, Subgraph("mlp", 1, has_adapters=True), H200_BANDWIDTH, False),
    ],
)
def test_only_wide_dense_layers_on_fast_memory_get_it(
    hidden_size, quantize, subgraph, bandwidth, expected
):
    config = qwen2(hidden_size)
    precision = Precision(DTYPES["float16"], rounded_packings(config, "float16", quantize))
    assert needs_low_power(config, precision, subgraph, bandwidth) == expected

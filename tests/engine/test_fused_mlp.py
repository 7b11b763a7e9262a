"""One token's quantized layers, with the activation and the norms fused into the matmuls."""

import pytest

from tests.checkpoints import save, tiny_model
from tests.loaders import LOADERS, each_way, opened
from trtgen import build
from trtgen.engine.folder import Engine
from trtgen.engine.packings import rounded_packings
from trtgen.executor.checks import relative_error, replay, without_outliers
from trtgen.graph.builder import DTYPES
from trtgen.graph.calls import Call
from trtgen.graph.inputs import Precision
from trtgen.graph.subgraphs import Subgraph
from trtgen.graph.writer import lower_subgraph
from trtgen.models.catalog import describe


def needs_no_plan(config, precision):
    steps = lower_subgraph(config, precision, Subgraph("mlp", 1)).steps
    return all(isinstance(step, Call) for step in steps)


@pytest.mark.parametrize(
    ("loader", "family", "quantize"),
    each_way([("llama", "int4"), ("qwen3", "fp8")], ways=["gpu-lowering", "cuda"]),
)
def test_fused_steps_give_the_reference_logits(loader, family, quantize, tmp_path):
    dtype, tolerance = ("float16", 0.03) if loader is LOADERS["cuda"] else ("float32", 2e-4)
    checkpoint = save(tiny_model(family, intermediate_size=256, std=0.1), tmp_path / "model")
    options = {"dtype": dtype, "quantize": quantize, "max_context": 24, "max_batch": 2}
    engine = Engine(build(checkpoint, tmp_path / "engine", **options))
    assert needs_no_plan(engine.config, engine.precision)
    tokens, columns, expected = engine.reference
    with opened(loader, engine) as executor:
        for step, replayed in replay(executor, tokens.tolist()):
            errors = [(at, relative_error(row[columns], expected[at])) for at, row in replayed]
            assert without_outliers(errors) < tolerance, step


@pytest.mark.parametrize(
    ("fields", "quantize"),
    [
        ({"model_type": "llama"}, None),
        ({"model_type": "llama"}, "int8"),
        ({"model_type": "llama", "mlp_bias": True}, "int4"),
        ({"model_type": "llama", "attention_bias": True}, "int4"),
        ({"model_type": "llama", "hidden_act": "gelu"}, "int4"),
        *(({"model_type": name}, "int4") for name in ("gpt2", "gemma2", "olmo2", "mixtral")),
    ],
)
def test_other_layers_keep_their_plans(fields, quantize):
    _, config = describe(fields | {"num_hidden_layers": 1})
    precision = Precision(DTYPES["float16"], rounded_packings(config, "float16", quantize))
    assert not needs_no_plan(config, precision)

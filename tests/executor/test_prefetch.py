"""Which launches prefetch weights, and how many bytes."""

from dataclasses import replace

import pytest

from tests.checkpoints import H100
from tests.kernels.runners import RTX_3090
from trtgen.engine.packings import rounded_packings
from trtgen.executor.cuda.lowering import Lowering
from trtgen.graph.builder import DTYPES
from trtgen.graph.inputs import Precision
from trtgen.models.config import Experts, ModelConfig, Rope
from trtgen.step.forward import decoder_layer
from trtgen.step.model import Model, ModelWeights
from trtgen.step.shape import PassShape

MIB = 2**20
LLAMA_8B = ModelConfig(
    vocabulary=64,
    max_positions=64,
    layers=1,
    hidden=4096,
    tied=False,
    norm="rms",
    norm_epsilon=1e-5,
    heads=32,
    kv_heads=8,
    head_dim=128,
    attention_scales=[1.0],
    rope=Rope([1.0] * 64),
    intermediate=14336,
    activation="silu",
    gated=True,
)
NARROW = replace(LLAMA_8B, hidden=512, heads=4, kv_heads=4, intermediate=512)
MOE = replace(
    LLAMA_8B, intermediate=0, sparse=True, experts=Experts(count=8, chosen=2, intermediate=512)
)


def launches_of(config, quantize, num_tokens, target=H100):
    precision = Precision(DTYPES["float16"], rounded_packings(config, "float16", quantize))
    model = Model(ModelWeights(config, precision, arrays={}))
    ops = decoder_layer(model, 0, PassShape("decode", num_tokens, num_tokens))
    tasks = [task for op in ops for task in Lowering(target).tasks(op)]
    return [task for task in tasks if not isinstance(task, str)]


@pytest.mark.parametrize(
    ("config", "quantize", "num_tokens", "expected_mib"),
    [
        (LLAMA_8B, None, 1, [12]),
        (LLAMA_8B, None, 16, [24]),
        (LLAMA_8B, None, 64, [0]),
        (NARROW, None, 16, [2]),  # The rest of the layer has no more.
        (LLAMA_8B, "int4", 1, [8, 0, 8, 8, 8]),
        (LLAMA_8B, "int4", 64, [0] * 5),
        (MOE, "int4", 1, [8, 0, 0, 0, 0, 0]),
    ],
)
def test_small_steps_prefetch_what_runs_next(config, quantize, num_tokens, expected_mib):
    launches = launches_of(config, quantize, num_tokens)
    assert [launch.arguments.get("prefetch_bytes", 0) / MIB for launch in launches] == expected_mib


def test_only_hopper_gets_the_instruction():
    for target in H100, RTX_3090:
        for launch in launches_of(NARROW, "fp8", 1, target)[:2]:
            ptx = launch.kernel.compile(target).asm["ptx"]
            assert ("cp.async.bulk.prefetch" in ptx) == (target == H100)

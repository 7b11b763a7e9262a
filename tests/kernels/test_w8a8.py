"""The W8A8 kernels against their reference, in the interpreter and on the GPU."""

import numpy as np
import pytest

from tests.checkpoints import H100
from tests.kernels.runners import RTX_3090
from trtgen.graph.builder import DTYPES
from trtgen.graph.calls import Call, Matmul, Route
from trtgen.graph.packing import Packing
from trtgen.kernels.matmul.planner import launches_for
from trtgen.kernels.matmul.reference import multiply, round_activations, route
from trtgen.models.config import Experts

pytest.importorskip("triton", reason="Triton has no build for this platform")

PACKINGS = {
    "fp8": Packing("e4m3", quantizes_activations=True),
    "fp8-blocks": Packing("e4m3", group=128, quantizes_activations=True),
    "int8": Packing("uint8", zero=128, quantizes_activations=True),
}
EXPERTS = Experts(count=4, chosen=2, intermediate=1)
ADA = RTX_3090._replace(capability=89, multiprocessors=4)
# Hopper accumulates FP8 imprecisely, with errors of up to 0.003. Leaving the activations unrounded
# gives an error of 0.027 in FP8, and of 0.008 in int8.
TOLERANCE = {"fp8": 6e-3, "fp8-blocks": 6e-3, "int8": 3e-3}


def random_tensors(packing, n, k, dtype):
    random = np.random.default_rng(0)
    codes = random.integers(256, size=(n, k), dtype="u1")
    if packing.kind == "e4m3":
        codes[codes & 127 == 127] = 0  # NaN
    scales = random.uniform(0.5, 2, (n, -(-k // (packing.group or k)))).astype("f4") / 100
    return {**packing.pack_codes(codes, scales), "bias": random.standard_normal(n).astype(dtype)}


def compare(run, target, name, dtype, n, k, num_tokens, bucket, experts=None, is_down=False):
    """Token 0 is all zeros, and token 1 has a NaN. Padding holds NaN, and must not be written."""
    random = np.random.default_rng(1)
    dtype = DTYPES[dtype]
    num_experts, top_k = (experts.count, experts.chosen) if experts else (1, 1)
    tensors = random_tensors(PACKINGS[name], num_experts * n, k, dtype)
    matmul = Matmul(n, k, PACKINGS[name], 0.5, experts, is_down, quantizes_input=True)
    x = random.standard_normal((bucket, k * top_k if is_down else k))
    x = (x * random.uniform(0.1, 1, (bucket, 1))).astype(dtype)
    x[0] = 0
    x[1, ::k] = x[num_tokens:] = np.nan
    logits = random.standard_normal((bucket, num_experts)).astype("f4")
    arrays = {
        **tensors,
        "x": x,
        "logits": logits,
        "count": np.array([num_tokens], "i4"),
        "out": np.full((bucket, top_k * n), 7, dtype),
        "routing_weights": np.zeros((bucket, top_k), "f4"),
    }
    calls = [Call(matmul, {name: name for name in ("x", "out", "routing_weights", *tensors)})]
    expert_ids = None
    if experts:
        calls.insert(0, Call(Route(experts), {"x": "logits", "out": "routing_weights"}))
        expert_ids, tensors["routing_weights"] = route(experts, logits[:num_tokens], None)
    launches = [launch for call in calls for launch in launches_for(call, bucket, dtype, target)]
    if launches[-1].kernel.function != "w8a8_matmul":
        pytest.skip("FP8 needs a newer GPU")
    out = run(arrays, launches)["out"].astype("f4")

    assert not np.isfinite(out[1]).any()
    assert (out[num_tokens:] == 7).all()
    expected = multiply(matmul, x[:num_tokens].astype("f4"), tensors, expert_ids)
    expected, out = (np.delete(rows[:num_tokens], 1, axis=0) for rows in (expected, out))
    errors = np.linalg.norm(out - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < TOLERANCE[name]


@pytest.mark.parametrize("name", PACKINGS)
def test_w8a8_in_the_interpreter(name, in_interpreter):
    compare(in_interpreter, ADA, name, "float16", 70, 300, 20, 128)
    compare(in_interpreter, ADA, name, "float16", 24, 256, 12, 64, EXPERTS, name != "fp8")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8", "int8"])
def test_w8a8_on_the_gpu(name, on_gpu):
    compare(on_gpu, on_gpu.target, name, "float16", 2048, 1024, 2000, 2048)
    compare(on_gpu, on_gpu.target, name, "bfloat16", 200, 2880, 100, 128)
    compare(on_gpu, on_gpu.target, name, "float16", 200, 512, 70, 100)


@pytest.mark.parametrize("bucket", [17, 100, 300])
def test_the_scratch_buffers_hold_the_padding_of_the_last_tile(bucket):
    matmul = Matmul(200, 512, PACKINGS["fp8"], quantizes_input=True)
    quantize, multiply = launches_for(Call(matmul, {}), bucket, DTYPES["float16"], H100)
    num_rows = multiply.arguments["max_m_tiles"] * multiply.kernel.constants["BLOCK_M"]
    assert num_rows > bucket
    assert quantize.scratch[multiply.arguments["x_codes"]] >= num_rows * 512
    assert quantize.scratch[multiply.arguments["x_scales"]] >= num_rows * 4


@pytest.mark.gpu
@pytest.mark.parametrize("name", PACKINGS)
def test_w8a8_experts_on_the_gpu(name, on_gpu):
    for is_down in False, True:
        compare(on_gpu, on_gpu.target, name, "float16", 200, 768, 200, 256, EXPERTS, is_down)


@pytest.mark.parametrize(
    ("name", "target", "instruction"),
    [("fp8", H100, "f32.e4m3.e4m3"), ("int8", RTX_3090, "s32.s8.s8")],
)
def test_the_matmul_uses_the_8_bit_tensor_cores(name, target, instruction):
    call = Call(Matmul(64, 256, PACKINGS[name], quantizes_input=True), {})
    quantize, matmul = launches_for(call, 128, DTYPES["bfloat16"], target)
    assert quantize.kernel.build(target).code.startswith(b"\x7fELF")
    assert instruction in matmul.kernel.compile(target).asm["ptx"]


def test_scaling_and_rounding_to_int8_do_not_fuse():
    call = Call(Matmul(64, 256, PACKINGS["int8"], quantizes_input=True), {})
    quantize, _ = launches_for(call, 128, DTYPES["float16"], H100)
    assert "fma" not in quantize.kernel.compile(H100).asm["ptx"]


def test_a_gpu_without_fp8_keeps_its_activations():
    call = Call(Matmul(64, 256, PACKINGS["fp8"], quantizes_input=True), {})
    (launch,) = launches_for(call, 128, DTYPES["float16"], RTX_3090)
    assert launch.kernel.function == "quantized_moe_matmul"


def test_activations_are_rounded_with_a_scale_for_each_token_or_group():
    x = np.zeros((2, 256), "f4")
    x[0, [0, 1, 200]] = 448, 17.5, 1e-4
    x[1, :2] = -254, 4.9
    assert round_activations(x, PACKINGS["fp8"])[0, [0, 1, 200]].tolist() == [448, 18, 0]
    assert round_activations(x, PACKINGS["fp8-blocks"])[0, 200] == pytest.approx(1e-4)
    assert round_activations(x, PACKINGS["int8"])[1, :2].tolist() == [-254, 4]

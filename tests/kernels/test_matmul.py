"""The quantized and MoE matmuls against their reference, in the interpreter and on the GPU."""

import json
import re
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from tests.checkpoints import H100
from tests.kernels.runners import RTX_3090, SMALL_GPU, PortedKernel
from trtgen import TrtgenError
from trtgen.engine import compiler
from trtgen.executor.limits import BUCKETS
from trtgen.graph import int8
from trtgen.graph.builder import DTYPES
from trtgen.graph.calls import Call, Matmul, Route
from trtgen.graph.packing import INT8, Packing
from trtgen.kernels.compile import TMEM_COLUMNS, Target
from trtgen.kernels.matmul.planner import launch_for
from trtgen.kernels.matmul.reference import multiply, route
from trtgen.models.config import Experts
from trtgen.models.quantized.packed import VALUES, Packed

pytest.importorskip("triton", reason="Triton has no build for this platform")

B200 = Target("B200", 100, 148, 227 * 1024)
LARGE_INT4 = Matmul(28672, 4096, Packing("uint4", 128, "float16", zero=None))
TOLERANCE = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 2e-2}
# The kind of codes, the size of a group, the scales' dtype, and whether there are zero points.
FORMATS = {
    "plain": None,
    "int8": INT8,
    "uint4": ("uint4", 128, "float16", False),
    "uint4-zeros": ("uint4", 32, "bfloat16", True),
    "uint4-odd-groups": ("uint4", 20, "float32", True),
    "uint8-rows": ("uint8", 2**20, "float32", True),
    "e2m1": ("e2m1", 32, "bfloat16", False),
    "e4m3-blocks": ("e4m3", 128, "float32", False),
    "nvfp4": ("e2m1", 16, "float8_e4m3fn", False),
}


def random_packed(num_rows, num_columns, kind, group_size, scale_dtype, has_zeros, shuffled=False):
    random = np.random.default_rng(0)
    num_levels = len(VALUES[kind])
    bytes_per_row = num_columns if num_levels == 256 else num_columns // 2
    codes = random.integers(256, size=(num_rows, bytes_per_row), dtype="u1")
    if kind == "e4m3":
        codes[codes & 127 == 127] = 0  # NaN
    shape = num_rows, -(-num_columns // group_size)
    scales = random.uniform(0.5, 2, shape) / np.nanstd(VALUES[kind])
    middle = num_levels // 2 if kind.startswith("uint") else 0
    zeros = middle + has_zeros * random.integers(-3, 4, shape)
    groups = np.arange(num_columns, dtype="i4") // group_size
    if shuffled:
        groups = random.permutation(groups)
    packed = Packed(
        kind, codes, scales.astype(scale_dtype).astype("f4"), zeros.astype("u1"), groups
    )
    return as_nvfp4(packed) if scale_dtype == "float8_e4m3fn" else packed


def as_nvfp4(packed):
    """Give each row a few neighbouring E4M3 scales, so that the rows together use all of them."""
    random = np.random.default_rng(0)
    largest = np.linspace(1, 126, len(packed.scales), dtype=int)[:, None]
    scales = VALUES["e4m3"][np.maximum(largest - random.integers(12, size=packed.scales.shape), 0)]
    tensor_scales = random.uniform(0.3, 0.6, largest.shape) / VALUES["e4m3"][largest]
    return replace(packed, scales=scales, tensor_scales=tensor_scales.astype("f4"))


def random_matrix(name, num_rows, num_columns, dtype):
    """Return a matrix's packing, its tensors, and the number of inputs that the kernel reads."""
    values = np.random.default_rng(0).standard_normal((num_rows, num_columns), np.float32)
    if name == "plain":
        return None, {"weight": values.astype(dtype)}, num_columns
    if name == "int8":
        words, scales = int8.pack(values)
        return INT8, {"weight": words, "scales": scales}, num_columns
    packed = random_packed(num_rows, num_columns, *FORMATS[name])
    packing = Packing.for_matrix(packed)
    return packing, dict(packing.pack(packed)), packing.ordered or num_columns


def compare(run, name, dtype, n, k, num_tokens, bucket, experts=None, is_down=False):
    """Check a matmul against the reference. Padding rows hold NaN, and must not be written."""
    random = np.random.default_rng(1)
    dtype = DTYPES[dtype]
    num_experts = experts.count if experts else 1
    top_k = experts.chosen if experts else 1
    packing, tensors, k = random_matrix(name, num_experts * n, k, dtype)
    tensors["bias"] = random.standard_normal(num_experts * n).astype(dtype)
    matmul = Matmul(n, k, packing, 0.5, experts, applies_routing_weights=is_down)
    x = (random.standard_normal((bucket, k * top_k if is_down else k)) / 30).astype(dtype)
    logits = random.standard_normal((bucket, num_experts)) + np.linspace(0, 2, num_experts)
    logits = logits.astype("f4")
    x[num_tokens:] = logits[num_tokens:] = np.nan
    arrays = {
        **tensors,
        "x": x,
        "logits": logits,
        "count": np.array([num_tokens], "i4"),
        "out": np.full((bucket, top_k * n), 7, dtype),
        "expert_scales": np.arange(num_experts).astype(dtype),
        "routing_weights": np.zeros((bucket, top_k), "f4"),
    }
    calls = [Call(matmul, {name: name for name in ("x", "out", "routing_weights", *tensors)})]
    if experts:
        names = {"x": "logits", "out": "routing_weights", "scales": "expert_scales"}
        calls.insert(0, Call(Route(experts), names))
    launches = [launch_for(call, bucket, dtype, run.target) for call in calls]
    results = run(arrays, launches * 2)  # the first run must leave the scratch buffers reset

    expert_ids = None
    if experts:
        expert_scales = arrays["expert_scales"] if experts.scaled else None
        expert_ids, weights = route(experts, logits[:num_tokens], expert_scales)
        np.testing.assert_allclose(results["routing_weights"][:num_tokens], weights, 1e-5)
        tensors["routing_weights"] = weights
    expected = multiply(matmul, x[:num_tokens].astype("f4"), tensors, expert_ids)
    error = np.abs(results["out"][:num_tokens].astype("f4") - expected).max()
    assert error / np.abs(expected).max() < TOLERANCE[dtype.name]
    assert (results["out"][num_tokens:] == 7).all()


def kernel_for(matmul, num_tokens, dtype, target):
    return launch_for(Call(matmul, {}), num_tokens, DTYPES[dtype], target).kernel


@pytest.mark.parametrize(
    ("name", "shuffled"), [*product(list(FORMATS)[2:-1], [False, True]), ("nvfp4", False)]
)
def test_packing_keeps_every_value(name, shuffled):
    packed = random_packed(6, 200, *FORMATS[name], shuffled)
    packing = Packing.for_matrix(packed)
    np.testing.assert_array_equal(packing.dequantize(packing.pack(packed), 200), packed.widen())


@pytest.mark.parametrize(("dtype", "tokens", "bucket"), [("float32", 3, 8), ("float16", 40, 64)])
@pytest.mark.parametrize("name", FORMATS)
def test_matmuls_in_the_interpreter(name, dtype, tokens, bucket, in_interpreter):
    compare(in_interpreter, name, dtype, 70, 1000, tokens, bucket)


@pytest.mark.parametrize("k", [1024, 2880])
def test_nvfp4_for_one_token_in_the_interpreter(k, in_interpreter):
    compare(in_interpreter, "nvfp4", "float16", 70, k, 1, 1)


EXPERTS = {
    "plain": Experts(count=6, chosen=2, intermediate=1, renormalized=False),
    "e2m1": Experts(count=33, chosen=4, intermediate=1, scaled=True),
    "nvfp4": Experts(count=5, chosen=3, intermediate=1),
}


@pytest.mark.parametrize(("tokens", "bucket", "is_down"), [(1, 1, False), (50, 64, True)])
@pytest.mark.parametrize("name", EXPERTS)
def test_experts_in_the_interpreter(name, tokens, bucket, is_down, in_interpreter):
    compare(in_interpreter, name, "float16", 24, 160, tokens, bucket, EXPERTS[name], is_down)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
def test_matmuls_on_the_gpu(name, on_gpu):
    compare(on_gpu, name, "float16", 1024, 4096, 5, 8)
    compare(on_gpu, name, "bfloat16", 200, 2880, 40, 64)
    compare(on_gpu, name, "float16", 520, 1000, 300, 512)
    compare(on_gpu, name, "float32", 70, 200, 20, 64)


@pytest.mark.gpu
def test_nvfp4_for_one_token_on_the_gpu(on_gpu):
    compare(on_gpu, "nvfp4", "float16", 1024, 4096, 1, 1)
    compare(on_gpu, "nvfp4", "bfloat16", 200, 2880, 1, 1)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "bucket"), [(1, 1), (50, 64), (2000, 2048)])
@pytest.mark.parametrize("name", EXPERTS)
def test_experts_on_the_gpu(name, tokens, bucket, on_gpu):
    for dtype, is_down in ("float16", False), ("bfloat16", True):
        compare(on_gpu, name, dtype, 200, 1440, tokens, bucket, EXPERTS[name], is_down)


@pytest.mark.parametrize(
    ("capability", "name", "tokens"),
    [(80, "e4m3-blocks", 8), (120, "e2m1", 512), (120, "nvfp4", 1)],
)
def test_the_kernels_compile_without_a_gpu(capability, name, tokens):
    target = SMALL_GPU._replace(capability=capability)
    packing, _, _ = random_matrix(name, 1, 512, DTYPES["bfloat16"])
    operations = Matmul(64, 512, packing, experts=EXPERTS["e2m1"]), Route(EXPERTS["e2m1"])
    kernels = [kernel_for(operation, tokens, "bfloat16", target) for operation in operations]
    assert all(code.startswith(b"\x7fELF") for code, _ in compiler.build_all(kernels, target, 1))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("count", "chosen", "hidden", "width"),
    [(8, 2, 4096, 14336), (128, 4, 2880, 2880), (256, 8, 2048, 512)],  # Mixtral, gpt-oss, Qwen3.5
)
def test_routing_and_moe_matmuls_agree_at_published_sizes(count, chosen, hidden, width, dtype):
    experts = Experts(count=count, chosen=chosen, intermediate=width)
    up = Matmul(2 * width, hidden, experts=experts)
    down = Matmul(hidden, width, experts=experts, applies_routing_weights=True)
    for target, num_tokens in product([SMALL_GPU, H100, B200], BUCKETS):
        routing, *matmuls = (
            launch_for(Call(operation, {}), num_tokens, DTYPES[dtype], target)
            for operation in (Route(experts), up, down)
        )
        for launch in matmuls:
            assert launch.kernel.constants["BLOCK_M"] == routing.arguments["block_m"]
            table_bytes = 4 * (1 + 3 * launch.arguments["max_m_tiles"])
            assert table_bytes == routing.scratch["matmul.tiles"]


def test_int8_words_are_never_converted_straight_to_fp16():
    """A word can reach 2**31, which FP16 cannot hold. Triton 3.9 is tempted to try."""
    kernel = kernel_for(Matmul(64, 128, INT8), 8, "float16", RTX_3090)
    ptx = kernel.compile(RTX_3090).asm["ptx"]
    assert "cvt.rn.f32.s32" in ptx
    assert not re.search(r"cvt\.\w+\.f16\.[su]32", ptx)


def test_a_large_tile_fits_the_tensor_memory():
    compiled = kernel_for(LARGE_INT4, 2048, "float16", B200).compile(B200)
    assert 0 < compiled.metadata.tmem_size <= TMEM_COLUMNS
    assert "trap;" not in compiled.asm["ptx"]


def test_a_kernel_that_exceeds_the_tensor_memory_is_refused(monkeypatch):
    monkeypatch.setattr("trtgen.kernels.compile.TMEM_COLUMNS", 16)
    kernel = kernel_for(Matmul(128, 128), 64, "float16", B200)._replace(num_stages=1)
    with pytest.raises(TrtgenError, match=r"needs \d+ columns of tensor memory, and the B200"):
        kernel.build(B200)


def test_tiles_of_eight_tokens_keep_off_wgmma():
    ptx = kernel_for(Matmul(64, 128), 8, "float16", H100).compile(H100).asm["ptx"]
    assert "mma.sync" in ptx and "wgmma" not in ptx


def test_the_code_of_an_rtx_3090_assembles_for_hopper():
    kernel = kernel_for(Matmul(64, 128), 8, "float16", RTX_3090)
    ((code, launch),) = compiler.build_all([PortedKernel(kernel, RTX_3090)], H100, 1)
    assert code.startswith(b"\x7fELF") and not json.loads(launch)["early"]

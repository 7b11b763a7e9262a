"""Products and routing against their reference, in the interpreter and on the GPU."""

import numpy as np
import pytest

from tests.kernels.runners import SMALL_GPU
from trtgen.engine import compiler
from trtgen.executor.limits import BUCKETS
from trtgen.graph import int8
from trtgen.graph.builder import DTYPES
from trtgen.graph.calls import Call, Matmul, Route
from trtgen.graph.packing import INT8, Packing
from trtgen.kernels.matmul.reference import multiply, route
from trtgen.kernels.matmul.tiles import launch_for
from trtgen.models.config import Experts
from trtgen.models.quantized.packed import VALUES, Packed

pytest.importorskip("triton", reason="Triton has no build for this platform")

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
}


def random_packed(rows, columns, kind, group, scales, zeros, shuffled=False):
    random, levels = np.random.default_rng(0), len(VALUES[kind])
    size = rows, -(-columns // group)
    codes = random.integers(
        256, size=(rows, columns if levels == 256 else columns // 2), dtype="u1"
    )
    if kind == "e4m3":
        codes[codes & 127 == 127] = 0  # NaN
    scales = (random.uniform(0.5, 2, size) / np.nanstd(VALUES[kind])).astype(scales).astype("f4")
    middle = levels // 2 if kind.startswith("uint") else 0
    zeros = (middle + zeros * random.integers(-3, 4, size)).astype("u1")
    groups = np.arange(columns, dtype="i4") // group
    return Packed(kind, codes, scales, zeros, random.permutation(groups) if shuffled else groups)


def matrix(name, rows, columns, dtype):
    """Its packing and parts, and the number of inputs that the kernel reads."""
    values = np.random.default_rng(0).standard_normal((rows, columns), np.float32)
    if (form := FORMATS[name]) is None:
        return None, {"weight": values.astype(dtype)}, columns
    if form == INT8:
        return INT8, dict(zip(("weight", "scales"), int8.pack(values), strict=True)), columns
    packing = Packing.for_matrix(packed := random_packed(rows, columns, *form))
    return packing, dict(packing.pack(packed)), packing.ordered or columns


def compare(run, name, dtype, rows, columns, tokens, bucket, experts=None, per_token=True):
    """The padding of the inputs is NaN, and that of the result must stay as it is."""
    random, dtype = np.random.default_rng(1), DTYPES[dtype]
    count, chosen = (experts.count, experts.chosen) if experts else (1, 1)
    packing, parts, columns = matrix(name, count * rows, columns, dtype)
    parts["bias"] = random.standard_normal(count * rows).astype(dtype)
    product = Matmul(rows, columns, packing, 0.5, experts, not per_token)
    x = (random.standard_normal((bucket, columns * (1 if per_token else chosen))) / 30).astype(
        dtype
    )
    logits = (random.standard_normal((bucket, count)) + np.linspace(0, 2, count)).astype("f4")
    x[tokens:] = logits[tokens:] = np.nan
    arrays = {"x": x, "logits": logits, "count": np.array([tokens], "i4"), **parts}
    arrays |= {
        "out": np.full((bucket, chosen * rows), 7, dtype),
        "own": np.arange(count).astype(dtype),
    }
    arrays["routing_weights"] = np.zeros((bucket, chosen), "f4")
    calls = [Call(product, {name: name for name in ("x", "out", "routing_weights", *parts)})]
    if experts:
        calls.insert(
            0, Call(Route(experts), {"x": "logits", "out": "routing_weights", "scales": "own"})
        )
    launches = [launch_for(call, bucket, dtype, run.target) for call in calls]
    results, choice = run(arrays, launches * 2), None  # the first run must leave all in order

    if experts:
        choice, shares = route(experts, logits[:tokens], arrays["own"] if experts.scaled else None)
        np.testing.assert_allclose(results["routing_weights"][:tokens], shares, 1e-5)
        parts["routing_weights"] = shares
    expected = multiply(product, x[:tokens].astype("f4"), parts, choice)
    error = np.abs(results["out"][:tokens].astype("f4") - expected).max() / np.abs(expected).max()
    assert error < TOLERANCE[dtype.name]
    assert (results["out"][tokens:] == 7).all()


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("name", list(FORMATS)[2:])
def test_packing_keeps_every_value(name, shuffled):
    packing = Packing.for_matrix(packed := random_packed(6, 200, *FORMATS[name], shuffled))
    np.testing.assert_array_equal(packing.dequantize(packing.pack(packed), 200), packed.widen())


@pytest.mark.parametrize(("dtype", "tokens", "bucket"), [("float32", 3, 8), ("float16", 40, 64)])
@pytest.mark.parametrize("name", FORMATS)
def test_products_in_the_interpreter(name, dtype, tokens, bucket, in_interpreter):
    compare(in_interpreter, name, dtype, 70, 1000, tokens, bucket)


EXPERTS = {
    "plain": Experts(count=6, chosen=2, intermediate=1, renormalized=False),
    "e2m1": Experts(count=33, chosen=4, intermediate=1, scaled=True),
}


@pytest.mark.parametrize(("tokens", "bucket", "per_token"), [(1, 1, True), (50, 64, False)])
@pytest.mark.parametrize("name", EXPERTS)
def test_experts_in_the_interpreter(name, tokens, bucket, per_token, in_interpreter):
    compare(in_interpreter, name, "float16", 24, 160, tokens, bucket, EXPERTS[name], per_token)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
def test_products_on_the_gpu(name, on_gpu):
    compare(on_gpu, name, "float16", 1024, 4096, 5, 8)
    compare(on_gpu, name, "bfloat16", 200, 2880, 40, 64)
    compare(on_gpu, name, "float16", 520, 1000, 300, 512)
    compare(on_gpu, name, "float32", 70, 200, 20, 64)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "bucket"), [(1, 1), (50, 64), (2000, 2048)])
@pytest.mark.parametrize("name", EXPERTS)
def test_experts_on_the_gpu(name, tokens, bucket, on_gpu):
    for dtype, per_token in ("float16", True), ("bfloat16", False):
        compare(on_gpu, name, dtype, 200, 1440, tokens, bucket, EXPERTS[name], per_token)


@pytest.mark.parametrize(
    ("capability", "name", "tokens"), [(80, "e4m3-blocks", 8), (120, "e2m1", 512)]
)
def test_the_kernels_compile_without_a_gpu(capability, name, tokens):
    target, dtype = SMALL_GPU._replace(capability=capability), DTYPES["bfloat16"]
    product = Matmul(64, 512, matrix(name, 1, 512, dtype)[0], experts=(experts := EXPERTS["e2m1"]))
    calls = Call(product, {}), Call(Route(experts), {})
    kernels = [launch_for(call, tokens, dtype, target).kernel for call in calls]
    assert all(code.startswith(b"\x7fELF") for code, _ in compiler.build_all(kernels, target, 1))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("count", "chosen", "hidden", "width"),
    [(8, 2, 4096, 14336), (128, 4, 2880, 2880), (256, 8, 2048, 512)],  # Mixtral, gpt-oss, Qwen3.5
)
def test_route_and_its_products_agree_at_published_sizes(count, chosen, hidden, width, dtype):
    experts = Experts(count=count, chosen=chosen, intermediate=width)
    up = Matmul(2 * width, hidden, experts=experts)
    down = Matmul(hidden, width, experts=experts, applies_routing_weights=True)
    for target in (SMALL_GPU, SMALL_GPU._replace(multiprocessors=132, shared_bytes=227 * 2**10)):
        for tokens in BUCKETS:
            routing, *products = (
                launch_for(Call(operation, {}), tokens, DTYPES[dtype], target)
                for operation in (Route(experts), up, down)
            )
            for launch in products:
                assert launch.kernel.constants["TOKENS"] == routing.arguments["tile_tokens"]
                table = 4 * (1 + 3 * launch.arguments["most_tiles"])
                assert table == routing.scratch["products.tiles"]
            # To fetch ahead, it would read the tiles while `route` still writes them.
            assert not products[0].kernel.constants["AHEAD"]

"""The LoRA kernels against their NumPy reference, in Triton's interpreter and on a GPU."""

from array import array
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from tests.kernels.runners import RTX_3090
from trtgen.graph.adapter_pool import PAGE_RANK, AdapterPool
from trtgen.graph.builder import DTYPES
from trtgen.graph.calls import Call, Lora
from trtgen.kernels.lora.planner import lora_launches
from trtgen.kernels.lora.reference import lora_delta
from trtgen.kernels.lora.tiles import TILE_WORDS, adapter_tiles, max_tiles
from trtgen.kernels.span import NO_ADAPTER, AdapterPages, Span

ONE_PAGE = AdapterPages(first=0, num_pages=1)
TWO_PAGES = AdapterPages(first=2, num_pages=2)
MIXED = [(1, TWO_PAGES), (2, NO_ADAPTER), (1, ONE_PAGE), (19, TWO_PAGES), (1, ONE_PAGE)]


class Case(NamedTuple):
    spans: list[tuple[int, AdapterPages]]  # Each has its number of tokens.
    bucket: int
    in_features: int
    segments: tuple[int, ...]
    has_norm: bool = False


CASES = {
    "mixed": Case(MIXED, 32, 600, (64, 32, 32)),
    "odd-sizes": Case(MIXED[:3], 8, 40, (8, 4, 4, 21)),
    "token": Case([(1, TWO_PAGES)], 1, 600, (128, 70)),
    "token-with-norm": Case([(1, ONE_PAGE)], 1, 72, (8, 4, 4, 21), has_norm=True),
    "token-without-adapter": Case([(1, NO_ADAPTER)], 1, 64, (64,)),
}
LARGE_CASES = {
    "8b-qkv": Case(MIXED * 10, 256, 4096, (4096, 1024, 1024)),
    "8b-token": Case([(1, TWO_PAGES)], 1, 4096, (14336, 14336), has_norm=True),
}


def prepared(case, dtype, target):
    """Return the arrays, the launches and the expected rows. Pages of no adapter hold NaN."""
    random = np.random.default_rng(0)
    k = case.in_features
    n = sum(case.segments)
    a_size = len(case.segments) * PAGE_RANK * k
    pages = (random.normal(size=(4, a_size + PAGE_RANK * n)) * k**-0.25).astype(dtype)
    pages[1] = np.nan
    layout = SimpleNamespace(page_size=pages.shape[1])
    pool = AdapterPool(layout, dtype, num_slots=2, pages_per_slot=2)

    spans = [Span([0] * count, 0, array("i"), adapter=adapter) for count, adapter in case.spans]
    num_tokens = sum(count for count, _ in case.spans)
    words = adapter_tiles(spans)
    tiles = np.zeros(max_tiles(case.bucket, pool.num_slots) * TILE_WORDS, np.int32)
    tiles[: len(words)] = words

    io_dtype = DTYPES["float32"] if case.has_norm else dtype
    lora = Lora(k, case.segments, io_dtype, norm_epsilon=0.25, gain_offset=1)
    arrays = {
        "x": random.normal(size=(case.bucket, k)).astype(io_dtype),
        "out": np.full((case.bucket, n), np.nan, io_dtype),
        "a": pages.ravel(),
        "b": pages.ravel()[a_size:],
        "tiles": tiles,
    }
    arrays["x"][num_tokens:] = np.nan
    if case.has_norm:
        arrays["gain"] = random.normal(size=k).astype(dtype)
    by_page = {
        "a": pages[:, :a_size].reshape(4, -1, PAGE_RANK, k),
        "b": pages[:, a_size:].reshape(4, PAGE_RANK, n),
    }
    expected = lora_delta(lora, arrays["x"][:num_tokens].astype(np.float32), arrays | by_page)
    call = Call(lora, {name: name for name in arrays})
    return arrays, lora_launches(call, case.bucket, pool, target), expected


def assert_matches(run, case, dtype):
    arrays, launches, expected = prepared(case, DTYPES[dtype], run.target)
    out = run(arrays, launches)["out"].astype(np.float32)
    tolerance = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}[dtype]
    np.testing.assert_allclose(out[: len(expected)], expected, atol=tolerance * abs(expected).max())
    assert np.isnan(out[len(expected) :]).all()


@pytest.mark.parametrize("name", CASES)
def test_lora_in_the_interpreter(in_interpreter, name):
    assert_matches(in_interpreter, CASES[name], "float16")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_lora_on_the_gpu(on_gpu, dtype):
    for case in (CASES | LARGE_CASES).values():
        assert_matches(on_gpu, case, dtype)


@pytest.mark.parametrize("name", ["mixed", "token-with-norm"])
def test_the_lora_kernels_compile(name):
    _, launches, _ = prepared(CASES[name], DTYPES["bfloat16"], RTX_3090)
    for launch in launches:
        assert launch.kernel.build(RTX_3090).code

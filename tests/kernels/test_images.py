"""The kernels for images against their references, in Triton's interpreter and on the GPU."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.checkpoints import H100
from tests.kernels.configs import config_of
from tests.kernels.runners import RTX_3090
from trtgen.engine import compiler
from trtgen.graph.builder import DTYPES
from trtgen.kernels.images import launches, reference

pytest.importorskip("triton", reason="Triton has no build for this platform")

TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def encoder_of(heads, head_dim):
    return SimpleNamespace(heads=heads, head_dim=head_dim, attention_scale=head_dim**-0.5)


def assert_close(actual, expected, dtype):
    actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_allclose(actual, expected, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])


def check_attention(runner, dtype, heads, head_dim, num_patches, bucket):
    config = encoder_of(heads, head_dim)
    shape = 3, bucket, heads, head_dim
    inputs = np.random.default_rng(0).standard_normal(shape, np.float32).astype(DTYPES[dtype])
    inputs[:, num_patches:] = np.nan
    arrays = dict(zip(("query", "key", "value"), inputs, strict=True))
    arrays["attended"] = np.zeros_like(inputs[0])
    arrays["count"] = np.array([num_patches], np.int32)
    launch = launches.crop_attention_launch(config, DTYPES[dtype], bucket, runner.target)
    attended = runner(arrays, [launch])["attended"]

    real = inputs[:, :num_patches].astype(np.float32)
    expected = reference.attend_within_crop(*real, config.attention_scale)
    assert_close(attended[:num_patches], expected, dtype)
    assert not attended[num_patches:].any()


def check_insert(runner, dtype, adds):
    config = replace(config_of(1, 1, 16), hidden=72, layer_input=8, norm_gain="one_plus_weight")
    random = np.random.default_rng(0)
    arrays = {
        name: random.standard_normal((6, 72), np.float32).astype(DTYPES[dtype])
        for name in ("plane", "normed", "embedded")
    }
    arrays["output"] = random.standard_normal((6, 72), np.float32)
    arrays["next.attention_norm.weight"] = arrays["normed"][0].copy()
    arrays["feature_rows"] = np.array([0, 4, 5, 0, 1, 0], np.int32)
    expected = {name: array.copy() for name, array in arrays.items()}
    reference.insert_features(config, expected.__getitem__, "plane", adds)
    assert not np.array_equal(expected["output"], arrays["output"])

    launch = launches.insert_features_launch(config, DTYPES[dtype], "plane", adds, num_tokens=6)
    results = runner(arrays, [launch])
    for name in "output", "normed", "embedded":
        assert_close(results[name], expected[name], dtype)


def check_mrope(runner):
    random = np.random.default_rng(0)
    arrays = {
        "rope": random.standard_normal((25, 12), np.float32),
        "mrope_positions": random.integers(20, size=(5, 3), dtype=np.int32),
        "mrope_axes": np.array([0, 1, 2, 0, 1, 0] * 2 + [20], np.int32),
    }
    expected = arrays["rope"].copy()
    reference.fill_mrope_rows(expected, arrays["mrope_positions"], arrays["mrope_axes"])
    results = runner(arrays, [launches.mrope_launch(rotary_dim=12, num_tokens=5)])
    np.testing.assert_array_equal(results["rope"], expected)


@pytest.mark.parametrize(
    ("dtype", "num_patches"), [("float32", 4), ("float16", 64), ("float16", 150)]
)
def test_attention_in_the_interpreter(dtype, num_patches, in_interpreter):
    check_attention(in_interpreter, dtype, 2, 24, num_patches, bucket=200)


def test_the_decoders_kernels_in_the_interpreter(in_interpreter):
    for adds in False, True:
        check_insert(in_interpreter, "float16", adds)
    check_mrope(in_interpreter)


@pytest.mark.gpu
def test_the_kernels_for_images_on_the_gpu(on_gpu):
    check_attention(on_gpu, "bfloat16", 16, 64, num_patches=4000, bucket=4096)
    check_attention(on_gpu, "float16", 16, 72, num_patches=900, bucket=1024)
    check_insert(on_gpu, "bfloat16", adds=True)
    check_mrope(on_gpu)


@pytest.mark.parametrize("gpu", [H100, RTX_3090], ids=["sm_90", "sm_86"])
def test_the_largest_attention_compiles(gpu):
    launch = launches.crop_attention_launch(encoder_of(16, 72), DTYPES["bfloat16"], 4096, gpu)
    ((code, _),) = compiler.build_all([launch.kernel], gpu, children=0)
    assert code.startswith(b"\x7fELF")

import ml_dtypes
import numpy as np
import pytest

from tests.checkpoints import save, tiny_model
from tests.loaders import LOADERS
from tests.models.adapters import adapt
from trtgen import TrtgenError, build
from trtgen.diagnostics.verify import verify
from trtgen.engine.folder import Engine
from trtgen.engine.rounding import FORMATS, packing_for, rounded
from trtgen.models.quantized.arrays import cast

MATRIX = np.random.default_rng(0).standard_normal((64, 512), np.float32) * 0.02


def round_trip(matrix, quantize, dtype="float16"):
    packing = packing_for(quantize, matrix.shape[1], dtype)
    return packing.dequantize(rounded(matrix, packing), matrix.shape[1])


def test_fp8_is_the_nearest_value():
    matrix = MATRIX**5  # with many that are subnormal
    scales = np.abs(matrix).max(axis=1, keepdims=True) / 448
    nearest = (matrix / scales).astype(ml_dtypes.float8_e4m3fn).astype("f4") * scales
    np.testing.assert_array_equal(round_trip(matrix, "fp8"), nearest)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_int4_is_better_than_the_nearest_value_over_the_whole_range(dtype):
    groups = MATRIX.reshape(-1, 128)
    steps = np.ptp(groups, axis=1, keepdims=True) / 15
    zeros = np.rint(-groups.min(axis=1, keepdims=True) / steps)
    nearest = ((np.rint(groups / steps) + zeros).clip(0, 15) - zeros) * steps
    error = np.square(round_trip(MATRIX, "int4", dtype) - MATRIX).sum()
    assert error < 0.95 * np.square(nearest - groups).sum()


@pytest.mark.parametrize(("columns", "group"), [(4096, 128), (576, 64), (96, 32), (77, 32)])
def test_the_groups_of_int4(columns, group):
    assert packing_for("int4", columns, "float16").group == group


@pytest.mark.parametrize("quantize", FORMATS)
def test_unusual_rows(quantize):
    row = MATRIX[0]
    matrix = np.stack([row * 0, row * 0 + 3, row * 0 - 3, row + 1, row * 1e5, row * 1e-20])
    errors = np.abs(round_trip(matrix, quantize, "bfloat16") - matrix).max(axis=1)
    assert (errors <= 0.2 * np.abs(matrix).max(axis=1)).all()


@pytest.mark.parametrize("target", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("source", ["float16", "bfloat16"])
def test_quick_casts_give_numpys_values(source, target):
    every = np.arange(2**16, dtype="u2").view(source).reshape(256, 256).T
    with np.errstate(all="ignore"):
        expected = every.astype("f4").astype(target).astype("f4")
        np.testing.assert_array_equal(cast(every, target).astype("f4"), expected)


@pytest.mark.parametrize(("value", "named"), [(np.nan, "holds NaN"), (1e9, "overflows float16")])
def test_weights_that_int4_cannot_hold(value, named, tmp_path):
    model = tiny_model("llama")
    model.model.layers[1].mlp.up_proj.weight.data[3, 5] = value
    with pytest.raises(TrtgenError, match=rf"layers\.1\.up\.weight {named}"):
        build(save(model, tmp_path), quantize="int4")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(("quantize", "family"), [("int4", "gpt2"), ("fp8", "phi3")])
def test_verify_passes_the_rounding_and_no_other_change(quantize, family, tmp_path):
    adapter, _ = adapt(tiny_model(family), tmp_path)
    engine = Engine(build(adapter, quantize=quantize, max_context=16, max_batch=1))
    assert verify(engine, LOADERS["cpu"], 16).passed
    model = tiny_model(family)
    next(p for name, p in model.named_parameters() if "1.mlp" in name).data *= 2
    save(model, tmp_path / "base")
    report = verify(engine, LOADERS["cpu"], 16)
    assert not report.passed and report.divergence.startswith("layer 1")

"""The matmul kernel's fused epilogues against their reference."""

import numpy as np
import pytest

from trtgen.engine.rounding import packing_for, rounded
from trtgen.graph.builder import DTYPES
from trtgen.graph.calls import AddAndNorm, Call, Matmul, SwiGlu
from trtgen.kernels.matmul.planner import launch_for
from trtgen.kernels.matmul.reference import multiply

pytest.importorskip("triton", reason="Triton has no build for this platform")

TOLERANCE = {"float16": 3e-3, "bfloat16": 2e-2}
EPILOGUES = SwiGlu(output_scale=1 / 16), AddAndNorm(output_scale=16, epsilon=10)


def compare(run, quantize, dtype, n, k, epilogue):
    random = np.random.default_rng(0)
    packing = packing_for(quantize, k, dtype)
    matmul = Matmul(n, k, packing, epilogue=epilogue)
    out_width = n // 2 if isinstance(epilogue, SwiGlu) else n
    arrays = {
        **rounded(random.standard_normal((n, k), "f4"), packing),
        "x": (random.standard_normal((1, k)) / k**0.5).astype(DTYPES[dtype]),
        "residual": 16 * random.standard_normal((1, n), "f4"),
        "gain": random.uniform(0.5, 2, n).astype(DTYPES[dtype]),
        "new_residual": np.zeros((1, n), "f4"),
        "out": np.full((2, out_width), 7, DTYPES[dtype]),
        "count": np.array([1], "i4"),
    }
    call = Call(matmul, {name: name for name in arrays})
    launch = launch_for(call, 1, DTYPES[dtype], run.target)
    # The second run has another input, so it is right only if the first has reset the counters.
    first = launch._replace(arguments=launch.arguments | {"x": "other_x"})
    results = run({**arrays, "other_x": -arrays["x"]}, [first, launch])

    expected_out = multiply(matmul, arrays["x"].astype("f4"), arrays, None)
    for name, expected in ("out", expected_out), ("new_residual", arrays["new_residual"]):
        error = np.abs(results[name][:1].astype("f4") - expected).max()
        assert error <= TOLERANCE[dtype] * np.abs(expected).max(), name
    assert (results["out"][1] == 7).all()


@pytest.mark.parametrize("epilogue", EPILOGUES, ids=["swiglu", "add-and-norm"])
@pytest.mark.parametrize(("quantize", "k"), [("int4", 256), ("fp8", 1024)])
def test_epilogues_in_the_interpreter(quantize, k, epilogue, in_interpreter):
    compare(in_interpreter, quantize, "float16", 70, k, epilogue)


@pytest.mark.gpu
@pytest.mark.parametrize(("quantize", "dtype"), [("int4", "float16"), ("fp8", "bfloat16")])
def test_epilogues_on_the_gpu(quantize, dtype, on_gpu):
    for epilogue in EPILOGUES:
        compare(on_gpu, quantize, dtype, 4096, 2048, epilogue)
        compare(on_gpu, quantize, dtype, 200, 576, epilogue)

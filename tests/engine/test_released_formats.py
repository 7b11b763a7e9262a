"""Folders that earlier releases wrote, with the logits that they gave. Never build them again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.loaders import FEW_SIZES, few_buckets
from trtgen import Generator
from trtgen.executor.checks import relative_error
from trtgen.executor.limits import BUCKETS

TOLERANCES = {
    "format1/llama-float16": 1e-2,
    "format1/llama-int8": 1e-2,
    "format1/gpt2-float32": 1e-4,
    "format1/gemma2-bfloat16": 8e-2,
    "format2/llama-float16": 1e-2,
    "format2/llama-int4": 1e-2,
    "format2/llama-fp8": 1e-2,
    "format2/llama-gptq": 1e-2,
    "format2/qwen3-moe-float32": 1e-4,
    "format2/qwen3-5-float16": 1e-2,
}
# The kernels for quantized weights change with the bucket, so a GPU loads these in all buckets.
QUANTIZED = {"format1/llama-int8", "format2/llama-int4", "format2/llama-fp8", "format2/llama-gptq"}


@pytest.mark.parametrize("name", TOLERANCES)
def test_it_opens_without_its_checkpoint_and_gives_its_logits(name, device, tmp_path):
    folder = Path(__file__).parent / name
    expected = np.load(f"{folder}.npz")
    copy = shutil.copytree(folder, tmp_path / "engine")
    sizes = BUCKETS if name in QUANTIZED else FEW_SIZES
    with few_buckets(sizes), Generator(copy, device) as generator:
        assert (generator.max_context, generator.max_batch) == (96, 2)
        assert generator.encode("7") == [8]
        logits = generator.logits(expected["tokens"])
    assert relative_error(logits, expected["logits"]) < TOLERANCES[name]

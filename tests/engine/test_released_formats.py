"""Folders that earlier releases wrote, with the logits that they gave. Never build them again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from trtgen import Generator
from trtgen.executor.checks import relative_error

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


@pytest.mark.parametrize("name", TOLERANCES)
def test_it_opens_without_its_checkpoint_and_gives_its_logits(name, device, tmp_path):
    folder = Path(__file__).parent / name
    expected = np.load(f"{folder}.npz")
    with Generator(shutil.copytree(folder, tmp_path / "engine"), device) as generator:
        assert (generator.max_context, generator.max_batch) == (96, 2)
        assert generator.encode("7") == [8]
        logits = generator.logits(expected["tokens"])
    assert relative_error(logits, expected["logits"]) < TOLERANCES[name]

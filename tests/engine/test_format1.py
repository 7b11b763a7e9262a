"""Folders that release 0.1.0 wrote, with the logits that it gave. Never build them again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from trtgen import Generator
from trtgen.executor.checks import relative_error

FOLDERS = Path(__file__).parent / "format1"
TOLERANCES = {"llama-float16": 1e-2, "llama-int8": 1e-2, "gpt2-float32": 1e-4}
TOLERANCES["gemma2-bfloat16"] = 8e-2


@pytest.mark.parametrize("name", TOLERANCES)
def test_it_opens_without_its_checkpoint_and_gives_its_logits(name, device, tmp_path):
    expected = np.load(FOLDERS / f"{name}.npz")
    with Generator(shutil.copytree(FOLDERS / name, tmp_path / name), device) as generator:
        assert (generator.max_context, generator.max_batch) == (96, 2)
        assert generator.encode("7") == [8]
        logits = generator.logits(expected["tokens"])
    assert relative_error(logits, expected["logits"]) < TOLERANCES[name]

"""Each kind of step, family and weight format gives the logits of PEFT's unmerged model."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.adapters.trained import tuned
from tests.checkpoints import logits_of, random_tokens, save, tiny_model
from tests.loaders import LOADERS, each_way, opened
from tests.quantizing import quantized
from trtgen import Generator, TrtgenError, build
from trtgen.adapters import Adapters
from trtgen.config import LoadConfig
from trtgen.diagnostics.original import load_original
from trtgen.engine.folder import Engine
from trtgen.executor.checks import check_engine, relative_error
from trtgen.graph import int8
from trtgen.kernels.span import AdapterPages, Span, own_blocks
from trtgen.step.batch import Batch

TOKENS = random_tokens(24)
SMALL = {"max_context": 64, "max_batch": 2}
CONFIG = LoadConfig(max_adapters=2, max_adapter_rank=32)
# Each has its own way to name, stack or reorder its matrices, or its own kind of block.
LAYOUTS = ["gpt_neox", "codegen", "phi3", "granite", "olmo2", "qwen3_5_moe_text"]
LOWERINGS = ["llama", "gpt2", "qwen3_5_text", "gemma4_text"]


def logits_in_steps(loader, engine, source):
    """Run the text as a prompt and then as lone tokens, with the adapter in the second slot."""
    engine = Engine(engine)
    adapter = Adapters(engine, replace(CONFIG, adapters={"it": source})).find("it")
    pages = AdapterPages(first=2, num_pages=len(adapter.pages))
    with opened(replace(loader, config=CONFIG), engine) as executor:
        executor.adapters.upload(pages.first, adapter.pages).result()
        rows = []
        for start, end in (0, 21), (21, 22), (22, 23), (23, 24):
            span = Span(TOKENS[start:end], start, own_blocks(64), end - start, adapter=pages)
            executor.submit(Batch([span], returns_logits=True, has_adapters=True))
            rows.append(executor.collect().logits)
    return np.concatenate(rows)


@pytest.mark.parametrize("family", LAYOUTS)
def test_the_layouts_of_families(family, tmp_path):
    model = tiny_model(family)
    adapter = tuned(model, tmp_path / "adapter")
    engine = build(save(model, tmp_path / "base"), dtype="float32", **SMALL)
    with Generator(engine, "cpu", adapters={"it": adapter.folder}) as generator:
        logits = generator.logits(TOKENS, adapter="it")
    np.testing.assert_allclose(logits, logits_of(adapter.model, TOKENS), atol=5e-4)


@pytest.mark.parametrize(
    ("loader", "family"), each_way(LOWERINGS, on_gpu=LOWERINGS[:2], ways=["gpu-lowering", "cuda"])
)
def test_prompts_and_lone_tokens(loader, family, tmp_path):
    model = tiny_model(family)
    adapter = tuned(model, tmp_path / "adapter", r=20)
    engine = build(save(model, tmp_path / "base"), dtype="float16", **SMALL)
    logits = logits_in_steps(loader, engine, adapter.folder)

    expected = logits_of(adapter.model, TOKENS)
    assert relative_error(logits_of(model, TOKENS), expected) > 0.1
    assert max(map(relative_error, logits, expected)) < 0.02


@pytest.mark.parametrize(
    ("loader", "method"),
    each_way(["act-order", "int8"], on_gpu=["act-order"], ways=["gpu-lowering", "cuda"]),
)
def test_quantized_bases(loader, method, tmp_path):
    """The reference has the engine's rounded weights, so a small fault in the adapter shows."""
    model = tiny_model("llama")
    for matrix in (p.data for p in model.model.parameters() if p.ndim == 2):
        matrix.copy_(torch.from_numpy(int8.unpack(*int8.pack(matrix.numpy()))))
    checkpoint = save(model, tmp_path / "base")
    if method == "int8":
        engine = build(checkpoint, quantize="int8", **SMALL)
    else:
        engine = build(quantized(checkpoint, method), **SMALL)
    model.name_or_path = str(checkpoint)
    source = tuned(model, tmp_path / "adapter").folder
    logits = logits_in_steps(loader, engine, source)
    assert max(map(relative_error, logits, logits_of(load_original(source), TOKENS))) < 0.04


def test_new_plans_for_adapters_are_checked_at_load(engine):
    """The check runs on the pool's first page, so values there stand in for a faulty plan."""
    engine = Engine(engine)
    with opened(replace(LOADERS["gpu-lowering"], config=CONFIG), engine) as executor:
        check_engine(executor, engine, new_plans=True)
        page = np.full((1, executor.adapters.pool.layout.page_size), 0.1, np.float32)
        executor.adapters.upload(0, page).result()
        with pytest.raises(TrtgenError, match="The plans are refused"):
            check_engine(executor, engine, new_plans=True)

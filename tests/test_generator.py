import asyncio
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

from tests.checkpoints import VOCABULARY, logits_of, save, tiny_model
from trtgen import BatchError, Generator, TrtgenError, build
from trtgen.executor.devices import gpu_count


@pytest.mark.parametrize("prompt", [None, 5, b"bytes", "text", [1.5], [True], [-1], [VOCABULARY]])
def test_bad_prompts(tiny, prompt):
    for call in (tiny.generate, tiny.stream, tiny.logits):
        with pytest.raises(TrtgenError) as raised:
            call(prompt)
        assert isinstance(raised.value, ValueError)


def test_seeds(tiny):
    def draw(**options):
        return tiny.generate([5], max_new_tokens=20, temperature=1, **options).token_ids

    assert draw() != draw()
    assert draw(seed=0) == draw(seed=0) != draw(seed=1)
    first, second = tiny.generate([[5], [5]], max_new_tokens=20, temperature=1)
    assert first.token_ids != second.token_ids


def test_logprobs_are_the_models_own(tiny, model):
    result = tiny.generate([5, 6], max_new_tokens=8, temperature=2, top_k=9, seed=0, logprobs=3)
    logits = logits_of(model, [5, 6, *result.token_ids])[1:-1]
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    np.testing.assert_allclose(result.logprobs, expected[range(8), result.token_ids], atol=1e-3)
    for top, row in zip(result.top_logprobs, expected, strict=True):
        assert top == pytest.approx({t: row[t] for t in np.argsort(-row)[:3]}, abs=1e-3)
    assert tiny.generate([5], max_new_tokens=1).logprobs is None


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    """Token 9 and position 100 are finite, but their norms overflow. The build meets neither."""
    model, folder = tiny_model("gpt2", tie_word_embeddings=False), tmp_path_factory.mktemp("poison")
    model.transformer.wte.weight.data[9] = model.transformer.wpe.weight.data[100] = 3e38
    checkpoint = save(model, folder / "model")
    return build(checkpoint, folder / "engine", dtype="float32", max_context=64, max_batch=2)


def test_a_logit_that_is_not_finite_is_an_error(poisoned, device):
    with Generator(poisoned, device, max_context=128, max_batch=1) as generator:
        before, chunks = generator.generate([5], max_new_tokens=9), []
        with pytest.raises(TrtgenError, match="not finite at position 100"):
            chunks.extend(generator.stream([5] * 75, logit_bias={9: -np.inf}))
        assert len(chunks) == 26
        with pytest.raises(TrtgenError, match="not finite at position 100"):
            generator.logits([5] * 110)
        assert generator.generate([5], max_new_tokens=9) == before


def test_a_cache_that_overflowed_is_not_reused(poisoned, device):
    with Generator(poisoned, device, max_context=128, max_batch=1) as generator:
        generator._loop.executor.depth = 4
        with pytest.raises(TrtgenError, match="not finite"):
            generator.generate([5] * 70 + [9], max_new_tokens=1)
        cached = [generator.generate([5] * 71, max_new_tokens=1).cached_tokens for _ in range(2)]
        assert cached == [0, 64]


def test_closing_ends_running_streams(tiny_engine, device):
    with Generator(tiny_engine, device, wait="sleep") as generator:
        stream = generator.stream([5])
        next(stream)
    generator.close()
    for call in (lambda: list(stream), lambda: generator.generate([5])):
        with pytest.raises(TrtgenError, match="closed"):
            call()


def test_closing_in_the_middle_of_a_step_as_a_signal_handler_would(tiny_engine, device):
    generator = Generator(tiny_engine, device)
    executor, order = generator._loop.executor, []
    collect, close = executor.collect, executor.close
    executor.collect = lambda: (generator.close(), order.append("collect"), collect())[-1]
    executor.close = lambda: (order.append("close"), close())
    with pytest.raises(TrtgenError, match="closed"):
        generator.generate([5])
    assert order == ["collect"] * (len(order) - 1) + ["close"] and len(order) > 1


def test_an_engine_that_cannot_fit_says_what_to_lower(device, tmp_path):
    model = save(tiny_model("llama", max_position_embeddings=2**30), tmp_path / "model")
    engine = build(model, dtype="float32", max_batch=1024, max_context=2**30)
    with pytest.raises(TrtgenError, match=r"KV cache of 512 GiB.*a lower max_context"):
        Generator(engine, device)


def test_an_empty_prompt_needs_a_start_token(tmp_path):
    folder = save(tiny_model("llama", bos_token_id=None), tmp_path / "model")
    with Generator(folder, "cpu") as generator, pytest.raises(ValueError, match="empty"):
        generator.logits([])


def test_devices(tiny_engine, caplog):
    with pytest.raises(ValueError, match="device must be"):
        Generator(tiny_engine, "tpu")
    with pytest.raises(TrtgenError, match="no cuda:99"):
        Generator(tiny_engine, "cuda:99")
    with Generator(tiny_engine) as generator:
        assert generator.device == ("cuda:0" if gpu_count() else "cpu")
    assert caplog.text.count("runs on the CPU") == (generator.device == "cpu")


def test_it_needs_no_torch_and_imports_no_driver(checkpoint):
    script = """
import sys
sys.modules["torch"] = None
import trtgen
assert not {"cuda.bindings", "tensorrt", "tensorrt_rtx", "transformers"} & set(sys.modules)
assert len(trtgen.Generator(sys.argv[1], "cpu").generate([5], max_new_tokens=3).token_ids) == 3
"""
    assert subprocess.run([sys.executable, "-c", script, checkpoint]).returncode == 0


def test_a_prompt_that_fails_keeps_its_neighbours_results(poisoned, device):
    prompts = [[5, 6], [5, 9], *([n] for n in range(10, 16))]
    with Generator(poisoned, device) as generator:
        alone = [generator.generate(p, max_new_tokens=4) for p in prompts if p != prompts[1]]
        for call in generator.generate, lambda *a, **k: asyncio.run(generator.agenerate(*a, **k)):
            with pytest.raises(BatchError, match=r"index 1 failed.*not finite") as raised:
                call(prompts, max_new_tokens=4)
            results = pickle.loads(pickle.dumps(raised.value)).results
            assert isinstance(results.pop(1), TrtgenError) and results == alone


def test_a_stream_outlives_its_generator(tiny, tiny_engine, device):
    async def read(chunks):
        return [chunk async for chunk in chunks]

    expected = list(tiny.stream([5], max_new_tokens=3))
    chunks = Generator(tiny_engine, device).stream([5], max_new_tokens=3)
    achunks = Generator(tiny_engine, device).astream([5], max_new_tokens=3)
    assert list(chunks) == asyncio.run(read(achunks)) == expected


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_an_error_and_leaves_the_device_alone(tiny, tiny_engine, device):
    script = """
import asyncio, os, signal, sys, pytest, trtgen
generator = trtgen.Generator(*sys.argv[1:])
before, stream = generator.generate([5], max_new_tokens=3), generator.stream([5])
next(stream)
if not os.fork():
    signal.alarm(30)
    for call in generator.generate, generator.logits, lambda _: list(stream):
        pytest.raises(trtgen.TrtgenError, call, [5]).match("after fork")
    pytest.raises(trtgen.TrtgenError, asyncio.run, generator.agenerate([5])).match("after fork")
    sys.exit()
assert os.wait()[1] == 0
assert generator.generate([5], max_new_tokens=3) == before and list(stream)
"""
    subprocess.run([sys.executable, "-c", script, tiny_engine, device], check=True)

from itertools import product

import numpy as np
import pytest

from tests.checkpoints import CONFIGS, random_tokens, real, save, tiny_model
from tests.cli.command import trtgen
from tests.loaders import LOADERS, each_way, opened
from trtgen import Generator, TrtgenError, build
from trtgen.diagnostics.verify import verify
from trtgen.engine.folder import Engine
from trtgen.executor.checks import relative_error, replay
from trtgen.graph import int8, tables
from trtgen.graph.matmuls import INT8_HALVED_K
from trtgen.kernels.sampling.sampler import scorer
from trtgen.kernels.span import Span, own_blocks
from trtgen.step.batch import Batch


def test_each_weight_is_within_half_a_step():
    matrix = np.random.default_rng(0).uniform(-1, 1, (50, 64)).astype(np.float32)
    matrix[0], matrix[1], matrix[2], matrix[3] = 0, -1, 1, matrix[3] * 1e-9
    errors = np.abs(int8.unpack(*int8.pack(matrix)) - matrix)
    assert (errors <= np.abs(matrix).max(axis=1, keepdims=True) / 127 * 0.501).all()


@pytest.mark.parametrize("family", CONFIGS)
def test_every_family_is_close_to_transformers(family, tmp_path):
    model = save(tiny_model(family), tmp_path)
    engine = Engine(build(model, quantize="int8", max_context=32, max_batch=1))
    report = verify(engine, LOADERS["gpu-lowering"], 32)
    assert report.passed and report.divergence is None, report


@pytest.mark.parametrize(
    ("loader", "family", "wide"),
    each_way(product(["gpt2", "llama"], [False, True]), on_gpu=[("gpt2", False), ("llama", True)]),
)
def test_all_steps_use_the_same_weights(loader, family, wide, tmp_path, monkeypatch):
    """Beside the error of 8 bits, a small fault in one graph would not show."""
    monkeypatch.setattr(tables, "MAX_FUSED_NORM_WIDTH", 0 if wide else 64)
    sizes = {"n_inner" if family == "gpt2" else "intermediate_size": INT8_HALVED_K if wide else 96}
    model = save(tiny_model(family, **sizes), tmp_path)
    engine = Engine(build(model, dtype="float32", quantize="int8", max_context=40, max_batch=2))
    tokens, columns, expected = engine.reference
    with opened(loader, engine) as executor:
        for step, replayed in replay(executor, tokens.tolist()):
            for position, logits in replayed:
                assert relative_error(logits[columns], expected[position]) < 1e-4, step


@pytest.mark.parametrize(("loader", "family"), each_way(["llama"], ways=["cpu", "cuda"]))
def test_a_wide_step_scores_its_later_rows_as_a_narrow_one_does(loader, family, tmp_path):
    """The head runs again for those, and in 8 bits its kernel must be told how many they are."""
    model = save(tiny_model(family), tmp_path)
    engine = Engine(build(model, dtype="float32", quantize="int8", max_context=128, max_batch=1))
    with opened(loader, engine, sizes=(1, 64, 128)) as executor:
        tokens, scores = random_tokens(executor.limits.max_rows + 9), []
        for rows in (len(tokens), 9):
            blocks, targets = own_blocks(len(tokens)), tokens[-rows:]
            span = Span(tokens, 0, blocks, rows, sampler=scorer(0), targets=targets)
            executor.submit(Batch([span], scores_in_passes=rows > 9))
            scores.append([sample.logprob for sample in executor.collect().samples[-9:]])
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_weights_keep_their_perplexity(name, tmp_path):
    folder = build(real(name), tmp_path, quantize="int8", max_context=256, max_batch=1)
    engine = Engine(folder)
    report = verify(engine, LOADERS["cpu"], 256)
    ours, theirs = report.perplexities
    assert report.passed and ours / theirs < 1.02, report
    parameters = sum(np.prod(shape) for shape in engine.config.weight_shapes().values())
    assert engine.weights.size < 0.52 * 2 * parameters


def test_the_command_builds_it_and_a_rebuild_keeps_it(tmp_path):
    model = save(tiny_model("llama"), tmp_path / "model")
    assert trtgen("build", model, "--quantize", "int8", "--device", "cpu").returncode == 0
    save(tiny_model("llama", seed=1), model)
    with Generator(model, "cpu") as generator:
        assert generator._loop.executor.model._engine.precision.packings


def test_what_cannot_be_quantized_is_refused(checkpoint, tmp_path):
    with pytest.raises(ValueError, match="must be one of int4, int8, fp8"):
        build(checkpoint, quantize="int3")
    with pytest.raises(TrtgenError, match=r"down\.weight needs a width that 4 divides"):
        build(save(tiny_model("llama", intermediate_size=97), tmp_path), quantize="int8")

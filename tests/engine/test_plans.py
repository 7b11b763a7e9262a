"""TensorRT-RTX builds plans without a GPU, so most of this runs anywhere."""

import os
import shutil
from dataclasses import replace
from itertools import product

import pytest
from onnx import helper

from tests.checkpoints import CONFIGS, assert_greedy, save, tiny_model
from trtgen import Generator, TrtgenError, build
from trtgen.backends import tensorrt
from trtgen.backends.tensorrt import Plan
from trtgen.engine import compiler
from trtgen.engine.folder import Engine
from trtgen.engine.plans import PlanCache
from trtgen.graph.attention import Attention
from trtgen.graph.shapes import draft_shapes

pytest.importorskip("tensorrt_rtx", reason="TensorRT-RTX has no build for this platform")


def cache_of(engine, gpu):
    return PlanCache(engine.plans, gpu, engine.graphs())


@pytest.fixture
def folder(checkpoint, tmp_path):
    return build(checkpoint, tmp_path / "engine", dtype="float32", max_context=32, max_batch=1)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [*product(CONFIGS, [None]), *product(["gpt2", "llama"], ["bfloat16", "float32"])],
)
def test_every_kind_of_plan_builds(family, dtype, tmp_path):
    engine = Engine(build(save(tiny_model(family), tmp_path / "model"), dtype=dtype))
    buckets = engine.buckets
    for shape in (buckets.decodes[0], buckets.decodes[-1], buckets.prefills[0], buckets.score):
        assert tensorrt.build_plan(engine.graph(shape).SerializeToString())


def test_the_plans_of_8_bits_and_of_speculation_build(checkpoint):
    engine = Engine(build(checkpoint, quantize="int8"))
    trial = replace(engine.buckets, proposals=4).trials[-1]
    for shape in (engine.buckets.decodes[0], trial, *draft_shapes(trial)):
        assert tensorrt.build_plan(engine.graph(shape).SerializeToString())


def test_a_failure_carries_tensorrts_message(folder):
    engine = Engine(folder)
    graph = engine.graph(engine.buckets.score)
    graph.graph.node[-1].CopyFrom(helper.make_node("Nonesuch", ["tokens"], ["logits"]))
    with pytest.raises(TrtgenError, match=r"(?s)could not parse the graph: \w+.*trtgen doctor"):
        compiler.compile_plan(graph.SerializeToString(), "")


def test_the_cache_misses_when_stale_or_damaged(folder, checkpoint, monkeypatch):
    engine = Engine(folder)
    cache, shape = cache_of(engine, "Some GPU"), engine.buckets.score
    assert cache.read(shape) is None
    plans = cache.build([shape], "", 1)
    cache.write(plans)
    assert cache.read(shape) == plans[shape]
    assert cache_of(engine, "Other GPU").read(shape) is None
    assert (
        cache_of(Engine(build(checkpoint, folder, max_context=32)), "Some GPU").read(shape) is None
    )
    with monkeypatch.context() as patch:
        patch.setattr(tensorrt, "version", lambda: "TensorRT-RTX 0.1")
        assert cache_of(engine, "Some GPU").read(shape) is None

    (path,) = cache.folder.iterdir()
    whole = path.read_bytes()
    for damaged in (whole[: len(whole) // 2], whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:]):
        path.write_bytes(damaged)
        assert cache.read(shape) is None


def test_a_cache_that_cannot_be_written_is_only_a_warning(folder, caplog):
    (folder / "plans").write_text("")
    engine = Engine(folder)
    cache_of(engine, "Some GPU").write({engine.buckets.score: Plan(b"plan")})
    assert "built again next time" in caplog.text


@pytest.mark.gpu
def test_bad_plans_are_rebuilt_at_load(folder, model):
    Generator(folder, "cuda").close()
    cut, foreign, *others = sorted(folder.glob("plans/*/*.plan"))
    os.truncate(cut, 1000)
    shutil.copy(others[0], foreign)
    before = {path: path.stat().st_mtime_ns for path in (cut, foreign, *others)}
    with Generator(folder, "cuda") as generator:
        assert_greedy(model, [7], generator.generate([7], max_new_tokens=9).token_ids)
    assert {path for path in before if path.stat().st_mtime_ns != before[path]} == {cut, foreign}


@pytest.mark.gpu
def test_a_plan_that_computes_wrongly_is_refused(folder, monkeypatch):
    rotate = Attention.rotate
    monkeypatch.setattr(
        Attention,
        "rotate",
        lambda self, x, s: x if self.shape.kind == "decode" else rotate(self, x, s),
    )
    with pytest.raises(TrtgenError, match=r"plan decode-1x1.* is refused"):
        Generator(folder, "cuda")
    assert not list(folder.glob("plans/*/*"))

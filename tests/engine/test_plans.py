"""TensorRT-RTX builds plans without a GPU, so most of this runs anywhere."""

import os
import shutil
from functools import cache
from itertools import product

import pytest
from onnx import helper

from tests.checkpoints import CONFIGS, H100, assert_greedy, tiny_model
from tests.models.special_variants import VARIANTS as SPECIAL_VARIANTS
from trtgen import Generator, TrtgenError, build
from trtgen.backends import tensorrt
from trtgen.engine import compiler
from trtgen.engine.compiler import PlanRecipe
from trtgen.engine.packings import rounded_packings
from trtgen.engine.plan_cache import PlanCache
from trtgen.graph.builder import DTYPES
from trtgen.graph.calls import Call
from trtgen.graph.inputs import Precision
from trtgen.graph.mlp import mlp
from trtgen.graph.subgraphs import (
    MAX_TOKENS,
    Subgraph,
    layer_kinds,
)
from trtgen.graph.writer import lower_subgraph
from trtgen.models.catalog import describe

pytest.importorskip("tensorrt_rtx", reason="TensorRT-RTX has no build for this platform")


build_plan = cache(tensorrt.build_plan)  # many families have subgraphs in common


def described(family, dtype=None, quantized=False, **options):
    kind, config = describe(tiny_model(family, **options).config.to_dict())
    dtype, quantize = dtype or kind.dtype, "int8" if quantized else None
    return config, Precision(DTYPES[dtype], rounded_packings(config, dtype, quantize))


def graph_of(family, subgraph, dtype=None):
    return lower_subgraph(*described(family, dtype), subgraph).steps[0]


def recipe(dtype=None):
    return PlanRecipe(graph_of("llama", Subgraph("qkv", 1), dtype).SerializeToString())


def loaded(folder, recipe, target=H100):
    """The cache after a load, and the plan that it gave."""
    plans, cache = {}, PlanCache(folder, target, children=0)
    cache.load({"subgraph": recipe}, plans.__setitem__)
    return cache, tuple(plans["subgraph"])


@pytest.fixture
def folder(checkpoint, tmp_path):
    return build(checkpoint, tmp_path / "engine", dtype="float32", max_context=32, max_batch=1)


@pytest.mark.parametrize(
    ("family", "dtype", "quantized"),
    [
        *product(CONFIGS, [None], [False]),
        *product(["gpt2", "llama"], ["bfloat16", "float32"], [False]),
        ("llama", None, True),
    ],
)
def test_every_kind_of_subgraph_builds(family, dtype, quantized):
    config, precision = described(family, dtype, quantized)
    assert_builds(config, precision, [1, 8] if dtype else [1, 8, MAX_TOKENS])


@pytest.mark.parametrize(
    "variant",
    [
        *("qwen3_moe-dense-layers", "gpt_oss", "qwen3_5_moe_text", "gemma4_text"),
        *("gemma4-experts", "olmo2", "ministral3"),
    ],
)
def test_the_subgraphs_of_special_families_build(variant):
    family, options = SPECIAL_VARIANTS.get(variant, (variant, {}))
    assert_builds(*described(family, **options), [1, 8])


def assert_builds(config, precision, tokens):
    sizes = product(tokens, set(layer_kinds(config, precision)))
    subgraphs = [Subgraph(kind, *size) for size in sizes for kind in ("embedding", "qkv", "mlp")]
    for subgraph in [
        *subgraphs,
        Subgraph("final_norm", 1),
        Subgraph("head", 1),
        Subgraph("head", 8),
    ]:
        for step in lower_subgraph(config, precision, subgraph).steps:
            assert isinstance(step, Call) or build_plan(step.SerializeToString())


def test_children_build_and_a_failure_carries_tensorrts_message(own_plans):
    assert all(code for code, _ in compiler.build_all([recipe(), recipe("bfloat16")], H100, 2))
    graph = graph_of("llama", Subgraph("head", 8))
    graph.graph.node[-1].CopyFrom(helper.make_node("Nonesuch", ["rows"], ["logits"]))
    with pytest.raises(TrtgenError, match=r"(?s)could not parse the graph: \w+.*trtgen doctor"):
        compiler.build_all([PlanRecipe(graph.SerializeToString())], H100, 1)


def test_the_cache_misses_when_stale_or_damaged(tmp_path, monkeypatch, own_plans):
    cache, plan = loaded(tmp_path, recipe())
    assert cache.is_new and not list(tmp_path.iterdir())
    cache.save({})
    again, saved = loaded(tmp_path, recipe())
    assert saved == plan and not again.is_new
    assert loaded(tmp_path, recipe(), H100._replace(name="Other GPU"))[0].is_new
    assert loaded(tmp_path, recipe("bfloat16"))[0].is_new
    with monkeypatch.context() as patch:
        patch.setattr(tensorrt, "version", lambda: "TensorRT-RTX 0.1")
        assert loaded(tmp_path, recipe())[0].is_new

    (path,) = cache.folder.iterdir()
    whole = path.read_bytes()
    for damaged in (whole[: len(whole) // 2], whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:]):
        path.write_bytes(damaged)
        assert loaded(tmp_path, recipe())[0].is_new


def test_a_saved_plan_that_does_not_load_is_built_again(tmp_path, own_plans):
    def use(name, built):
        if built[1] == b"for another driver":
            raise TrtgenError("It does not load.")

    loaded(tmp_path, recipe())[0].save({"subgraph": lambda: b"for another driver"})
    (cache := PlanCache(tmp_path, H100, children=0)).load({"subgraph": recipe()}, use)
    assert cache.is_new


def test_a_cache_that_cannot_be_written_is_only_a_warning(tmp_path, caplog, own_plans):
    (tmp_path / "plans").write_text("")
    loaded(tmp_path / "plans", recipe())[0].save({})
    assert "built again next time" in caplog.text


@pytest.mark.gpu
def test_bad_plans_are_rebuilt_at_load(folder, model, request):
    Generator(folder, "cuda").close()
    request.getfixturevalue("own_plans")
    cut, foreign, *others = sorted(folder.glob("plans/*/*.plan"), reverse=True)
    os.truncate(cut, 1000)
    shutil.copy(others[0], foreign)
    before = {path: path.stat().st_mtime_ns for path in (cut, foreign, *others)}
    with Generator(folder, "cuda") as generator:
        assert_greedy(model, [7], generator.generate([7], max_new_tokens=9).token_ids)
    assert {path for path in before if path.stat().st_mtime_ns != before[path]} == {cut, foreign}


@pytest.mark.gpu
def test_a_plan_that_computes_wrongly_is_refused(folder, monkeypatch):
    def wrong(modules, x, norm):
        return mlp(modules, x, norm) * (-1 if modules.tokens == 8 else 1)

    monkeypatch.setattr("trtgen.graph.writer.mlp", wrong)
    with pytest.raises(TrtgenError, match="plans are refused: in the check decode-8,"):
        Generator(folder, "cuda")
    assert not list(folder.glob("plans/*/*"))

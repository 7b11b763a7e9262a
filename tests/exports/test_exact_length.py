"""Exports whose past cannot be padded, and merged decoders."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests.checkpoints import H100, assert_greedy, logits_of, random_tokens, save, tiny_model
from tests.exports.editing import constant, edited, replace_input, value
from tests.loaders import with_plans
from trtgen import Generator, TrtgenError, build
from trtgen.backends import tensorrt
from trtgen.backends.ort import open_file
from trtgen.backends.tensors import Tensor
from trtgen.engine import compiler
from trtgen.executor.checks import relative_error
from trtgen.exports.exact_length_check import require_chunks, wrong_shapes
from trtgen.exports.export import Export
from trtgen.exports.merged import take_the_past_branch
from trtgen.exports.modes import first_mode
from trtgen.exports.shapes import PADDED, Mode
from trtgen.exports.signature import Shape, Signature
from trtgen.graph.builder import FLOAT32
from trtgen.models.checkpoint import Checkpoint

from peers import usual_export

CONTEXT, PAST = 24, "past_key_values_in"
EXACT, NEW_TOKENS = Mode(exact=True), Mode(exact=True, masks_past=False)
node = helper.make_node


@pytest.fixture(scope="module")
def original():
    return tiny_model("gpt_bigcode")


@pytest.fixture(scope="module")
def export_with(original, tmp_path_factory):
    source = Checkpoint(str(save(original, tmp_path_factory.mktemp("checkpoint"))))

    def export(*edits):
        path = tmp_path_factory.mktemp("export") / "model.onnx"
        usual_export.export(source, FLOAT32, path, reported=reported in edits)
        for edit in edits:
            path = edited(path, path.parent, edit)
        return path

    return export


def reported(graph):
    assert len(value(graph, PAST).type.tensor_type.shape.dim) == 5


def no_mask(graph):
    graph.input.remove(value(graph, "attention_mask"))
    ones = node("Expand", ["one", "size"], ["attention_mask"])
    for each in ones, node("Shape", ["input_ids"], ["size"]), constant("one", 1):
        graph.node.insert(0, each)


def no_positions(graph):
    graph.input.remove(value(graph, "position_ids"))
    replace_input(
        graph,
        "position_ids",
        constant("1", 1),
        node("Shape", ["past"], ["old"], start=3, end=4),
        node("Shape", ["input_ids"], ["ids"]),
        node("Expand", ["1", "ids"], ["each"]),
        node("CumSum", ["each", "1"], ["count"], exclusive=1),
        node("Add", ["count", "old"], ["counted"]),
    )


def merged(graph):
    """As Optimum merges: the weights are outside, and the branches name their outputs alike."""
    names = [output.name for output in graph.output]
    with_past = helper.make_graph(graph.node, "with_past", [], graph.output)
    without = helper.make_graph(graph.node, "no_past", [], graph.output)
    whole = without.node.pop()  # without a past, the present holds only the new tokens
    without.node.extend([node("Shape", ["past"], ["from"], start=3, end=4), constant("to", [9999])])
    only_new = node("Slice", [*whole.input, "from", "to", "time"], whole.output)
    without.node.extend([constant("time", [3]), only_new])
    del graph.node[:]
    graph.node.append(
        node("If", ["use_cache_branch"], names, then_branch=with_past, else_branch=without)
    )
    graph.input.append(helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1]))


def causal_mask(graph, *nodes):
    """The last of `nodes` is the new mask, from "before", "columns" and "queries"."""
    index, causal = next((n, x) for n, x in enumerate(graph.node) if x.op_type == "LessOrEqual")
    names = zip(causal.input, ("columns", "queries"), strict=True)
    nodes = *(node("Identity", [a], [b]) for a, b in names), *nodes
    nodes[-1].output[0], causal.output[0] = causal.output[0], "before"
    for each in reversed(nodes):
        graph.node.insert(index + 1, each)


def traced_with_one_token(graph):
    causal_mask(graph, node("Not", ["before"], ["after"]), node("Or", ["before", "after"], [""]))


def chunks_count_from_zero(graph):
    """Unless it has one token, a chunk sees as much as it would without a past."""
    causal_mask(
        graph,
        node("ReduceMin", ["queries"], ["first"]),
        node("ReduceMax", ["queries"], ["last"]),
        node("Equal", ["first", "last"], ["single"]),
        node("Sub", ["queries", "first"], ["early"]),
        node("LessOrEqual", ["columns", "early"], ["seen"]),
        node("Or", ["seen", "single"], [""]),
    )


def sliding_window(graph):
    causal_mask(
        graph,
        constant("window", 10),
        node("Add", ["columns", "window"], ["reach"]),
        node("Greater", ["reach", "queries"], ["near"]),
        node("And", ["before", "near"], [""]),
    )


def ignores_its_mask(graph):
    ones = node("Max", ["attention_mask", "one"], ["ones"])
    replace_input(graph, "attention_mask", constant("one", 1), ones)


def needs_a_past(graph):
    column = node("Gather", [PAST, "0"], ["column"], axis=4)
    nothing = node("Mul", ["sum", "0.0"], ["nothing"])
    total = node("ReduceSum", ["column"], ["sum"], keepdims=0)
    constants = constant("0", 0), constant("0.0", np.float32(0))
    same = node("Add", [PAST, "nothing"], ["same"])
    replace_input(graph, PAST, *constants, column, total, nothing, same)


FORMS = {
    (reported,): NEW_TOKENS,
    (no_positions,): EXACT,
    (merged,): PADDED,
    (no_positions, merged): EXACT,
    (no_positions, traced_with_one_token, merged): Mode(True, "never"),
    (reported, no_mask): EXACT,
    (reported, chunks_count_from_zero): Mode(True, "first", masks_past=False),
    (reported, needs_a_past): NEW_TOKENS._replace(min_past=1),
    (ignores_its_mask,): EXACT,
}


def name_of(edits):
    return "-".join(edit.__name__ for edit in edits)


def assert_right(generator, original, tolerance=1e-4):
    prompt = random_tokens(CONTEXT - 1)
    assert relative_error(generator.logits(prompt), logits_of(original, prompt)) < tolerance
    prompts = [random_tokens(length, length) for length in (1, 15, 2, 12)]
    for prompt, result in zip(prompts, generator.generate(prompts, max_new_tokens=99), strict=True):
        assert len(prompt + result.token_ids) == CONTEXT
        logits = logits_of(original, prompt + result.token_ids)[len(prompt) - 1 : -1]
        chosen = logits[np.arange(len(logits)), result.token_ids]
        np.testing.assert_allclose(chosen, logits.max(axis=1), atol=3 * tolerance)


@pytest.mark.parametrize("edits", FORMS, ids=name_of)
def test_each_form_gives_the_torch_models_tokens(edits, export_with, original):
    with Generator(export_with(*edits), "cpu", max_context=CONTEXT, max_batch=3) as generator:
        assert getattr(generator._loop.executor.model._shapes, "mode", PADDED) == FORMS[edits]
        assert_right(generator, original)


def test_long_prompts_and_cached_blocks(export_with, original):
    prompt = random_tokens(290)
    with Generator(export_with(reported), "cpu", max_context=300) as generator:
        assert relative_error(generator.logits(prompt), logits_of(original, prompt)) < 1e-4
        for _ in range(2):
            result = generator.generate(prompt)
            assert_greedy(original, prompt, result.token_ids)
        assert result.cached_tokens == 256


@pytest.mark.parametrize("config", ["{}", '{"sliding_window": 10}'])
def test_a_sliding_window_counts_only_real_columns(config, export_with):
    path, prompt = export_with(sliding_window), random_tokens(CONTEXT - 1)
    path.with_name("config.json").write_text(config)
    with Generator(path, "cpu", max_context=CONTEXT) as generator:
        logits = generator.logits(prompt)
    inputs = {"input_ids": [prompt], "position_ids": [range(len(prompt))]}
    inputs["attention_mask"] = np.ones((1, len(prompt)), int)
    (past,) = Export(path, None, CONTEXT, 1).onnx.pasts
    inputs["past"] = np.zeros(past.sized(1, 0), FLOAT32)
    fresh = open_file(path)({name: np.array(x) for name, x in inputs.items()})["logits"][0]
    assert relative_error(logits, fresh) < 1e-4


def test_profiles_set_the_limits(export_with):
    path = export_with(reported)
    path.with_name("config.json").write_text('{"n_positions": 600}')
    export = Export(path, None, None, None)

    def profile(tokens, pasts):
        ends = zip(tokens, pasts, strict=True)
        least, most = (export.onnx.input_shapes(Shape(1, n, n + past, False)) for n, past in ends)
        return {name: (least[name], most[name]) for name in least}

    profiles = [profile((1, 1), (100, 255)), profile((1, 50), (0, 99))]
    shapes = export.shapes(export.onnx, profiles, NEW_TOKENS)
    assert (shapes.max_context, shapes.chunk, shapes.last_start) == (256, 50, 99)
    with pytest.raises(TrtgenError, match="attention_mask is shorter than its past"):
        export.shapes(export.onnx, profiles[1:])
    with pytest.raises(TrtgenError, match=r"no profile .*, 256\]"):
        Export(path, None, 257, None).shapes(export.onnx, profiles, NEW_TOKENS)
    with pytest.raises(TrtgenError, match=r"no profile .*, 0\]"):
        export.shapes(export.onnx, profiles[:1], NEW_TOKENS)


def test_folding_leaves_the_branch_with_a_past(export_with, original):
    path = edited(path := export_with(no_positions, merged), path.parent, take_the_past_branch)
    assert "If" not in {each.op_type for each in onnx.load(path).graph.node}
    with Generator(path, "cpu", max_context=CONTEXT) as generator:
        assert_right(generator, original)


def recipe_for(path, mode):
    pytest.importorskip("tensorrt_rtx", reason="TensorRT-RTX has no build for this platform")
    from trtgen.exports.plan import export_recipe

    return export_recipe(Export(path, None, CONTEXT, 1), mode)


@pytest.mark.parametrize("edits", [(reported,), (no_positions, merged)], ids=name_of)
def test_a_plan_builds_for_every_length(edits, export_with):
    assert recipe_for(export_with(*edits), FORMS[edits]).build(H100).engine


def test_an_operator_that_tensorrt_lacks_is_refused_by_name(export_with):
    def edit(graph):
        fused = next(each for each in graph.node if each.op_type == "Softmax")
        fused.op_type, fused.domain = "SparseAttention", "com.microsoft"

    path, tried = export_with(no_positions, edit, merged), []

    def attempt(mode):
        recipe = recipe_for(path, mode)
        tried.append(mode)
        return compiler.build_all([recipe], H100, 1)

    with pytest.raises(TrtgenError, match="lacks the operator SparseAttention"):
        first_mode(attempt)
    assert tried == [EXACT]


@pytest.mark.gpu
def test_a_merged_onnx_file_without_positions_on_the_gpu(export_with, original):
    path = export_with(no_positions, merged)
    with Generator(path, "cuda", max_context=CONTEXT) as generator:
        assert len(generator._loop.executor.model._passes) == CONTEXT + 2
        assert_right(generator, original)


@pytest.mark.gpu
def test_a_merged_onnx_file_stays_exact_after_a_16_bit_engine(export_with, original, tmp_path):
    """Its kernels are compiled in the caller's process, whose first plan decides about TF32."""
    engine = build(
        save(original, tmp_path / "checkpoint"), dtype="float16", max_context=64, max_batch=1
    )
    with_plans(engine, "cuda")
    path = export_with(no_positions, merged)
    prompt = random_tokens(CONTEXT - 1)
    script = f"""import sys, numpy, trtgen
trtgen.Generator(sys.argv[1], "cuda")
export = trtgen.Generator(sys.argv[2], "cuda", max_context={CONTEXT})
numpy.save(sys.argv[3], export.logits({prompt}))"""
    saved = tmp_path / "logits.npy"
    subprocess.run([sys.executable, "-c", script, engine, path, saved], check=True)
    assert relative_error(np.load(saved), logits_of(original, prompt)) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("min_past", [0, 1])
def test_the_reported_engine(min_past, export_with, original):
    path = export_with(reported)
    path.with_suffix(".engine").write_bytes(users_plan(path, NEW_TOKENS, min_past))
    with Generator(path.with_suffix(".engine"), "cuda") as generator:
        assert len(generator._loop.executor.model._passes) == CONTEXT + 3 - min_past
        assert_right(generator, original, tolerance=1e-2)  # such an engine uses TF32


def test_an_engine_that_still_has_its_branch_is_refused(export_with):
    onnx_file = Export(export_with(merged), None, CONTEXT, 1).onnx
    switch = {"use_cache_branch": Tensor(np.dtype(bool), (1,))}
    with pytest.raises(TrtgenError, match=r"operator If.*its ONNX file"):
        Signature(onnx_file.inputs | switch, onnx_file.outputs)


@pytest.mark.parametrize("edits", [(reported,), (reported, needs_a_past)], ids=name_of)
def test_a_fault_at_one_length_is_found(edits, export_with):
    with Generator(export_with(*edits), "cpu", max_context=200) as generator:
        model = (executor := generator._loop.executor).model
        shapes, run = model._shapes, model._run
        assert wrong_shapes(executor, shapes, 1e-3) == []

        def faulty(shape, inputs):
            if shape == shapes.at(150):
                inputs[PAST][..., -9:] = 0
            return run(shape, inputs)

        model._run = faulty
        assert set(wrong_shapes(executor, shapes, 1e-3)) == {shapes.at(150), shapes.at(100, 100)}
        with pytest.raises(TrtgenError, match="from position 101 on it takes no chunk"):
            require_chunks(replace(shapes, last_start=1))


def users_plan(path, mode, min_past):
    """With one wide profile."""
    sizes = Export(path, None, CONTEXT, 1).onnx.input_shapes
    ends = (1, min_past), (1, 9), (8, CONTEXT - 1)
    least, usual, most = (sizes(Shape(1, n, n + past, mode.masks_past)) for n, past in ends)
    return tensorrt.build_plan(path, [usual], [{name: (least[name], most[name]) for name in usual}])

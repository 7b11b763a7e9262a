"""Users' own exports, on a tiny one with a stacked past. test_real_models.py runs Optimum's."""

import subprocess
import sys
from contextlib import closing
from copy import deepcopy

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests.checkpoints import H100, assert_greedy, logits_of, random_tokens, real, save, tiny_model
from tests.exports.editing import constant, edited, replace_input, value
from tests.inputs.kinds import make
from tests.loaders import with_plans
from trtgen import Generator, TrtgenError, build
from trtgen.backends import tensorrt
from trtgen.backends.tensors import Tensor
from trtgen.executor.checks import relative_error
from trtgen.exports.export import Export
from trtgen.exports.signature import Shape, Signature
from trtgen.graph.builder import DTYPES
from trtgen.models.checkpoint import Checkpoint

from peers import usual_export

SMALL = {"max_context": 40, "max_batch": 1}


@pytest.fixture(scope="module")
def original():
    return tiny_model("gpt2")


@pytest.fixture(scope="module")
def source(original, tmp_path_factory):
    return Checkpoint(str(save(original, tmp_path_factory.mktemp("modèle exporté"))))


@pytest.fixture(scope="module")
def path(source):
    usual_export.export(source, DTYPES["float32"], source.folder / "model.onnx")
    return source.folder / "model.onnx"


@pytest.fixture(scope="module")
def generator(path, device):
    with Generator(path, device, max_context=300, max_batch=3) as generator:
        yield generator


@pytest.mark.parametrize("length", [1, 127, 128, 129, 250, 257, 299])
def test_cached_steps_equal_a_fresh_pass(generator, original, length):
    prompt = random_tokens(length)
    assert relative_error(generator.logits(prompt), logits_of(original, prompt)) < 1e-4
    result = generator.generate(prompt, max_new_tokens=12)
    assert len(result.token_ids) == min(12, 300 - length)
    assert_greedy(original, prompt, result.token_ids)


def test_float32_stays_exact_after_a_16_bit_engine(source, path, device, original, tmp_path):
    """In a new process, as the first plan that TensorRT loads decides whether it uses TF32."""
    engine, prompt = build(source.folder, dtype="float16", **SMALL), random_tokens(30)
    with_plans(engine, device)
    script = f"""import sys, numpy, trtgen
trtgen.Generator(sys.argv[1], "{device}")
numpy.save(sys.argv[3], trtgen.Generator(sys.argv[2], "{device}", **{SMALL}).logits({prompt}))"""
    saved = tmp_path / "logits.npy"
    subprocess.run([sys.executable, "-c", script, engine, path, saved], check=True)
    assert relative_error(np.load(saved), logits_of(original, prompt)) < 1e-4


def test_rows_that_come_and_go(generator, original):
    prompts = [random_tokens(length, length) for length in (3, 295, 40, 250, 1, 290, 9)]
    for prompt, result in zip(prompts, generator.generate(prompts, max_new_tokens=14), strict=True):
        assert_greedy(original, prompt, result.token_ids)


def test_cached_blocks_survive_steps_in_a_short_window(generator, original):
    prompt = random_tokens(280, seed=1)
    prompt += generator.generate(prompt, max_new_tokens=2).token_ids
    generator.generate([[5], [6]], max_new_tokens=3)
    result = generator.generate(prompt, max_new_tokens=1, logprobs=20)
    logits, (best,) = logits_of(original, prompt)[-1], result.top_logprobs
    assert result.cached_tokens == 256
    expected = logits[list(best)] - np.logaddexp.reduce(logits)
    np.testing.assert_allclose(list(best.values()), expected, atol=1e-4)


def test_limits_come_from_the_config_beside_the_file(path):
    with Generator(path, "cpu") as generator:
        assert (generator.max_context, generator.max_batch) == (600, 4)
    with pytest.raises(ValueError, match="max_context must be a whole number from 2 to 600"):
        Generator(path, "cpu", max_context=601)


def test_the_configs_beside_an_export_win_over_the_tokenizers(path, tmp_path):
    (tmp_path / "onnx").mkdir()
    onnx.save(onnx.load(path), copy := tmp_path / "onnx" / "model.onnx")
    with pytest.raises(TrtgenError, match="Give max_context"):
        Generator(copy, "cpu")
    (tmp_path / "config.json").write_text('{"n_positions": 50, "eos_token_id": [5, 6]}')
    with Generator(copy, "cpu", tokenizer=real("openai-community/gpt2")) as generator:
        assert generator.max_context == 50
        assert generator.generate("A", logit_bias={6: 99}).token_ids == [6]


def test_the_tokenizers_end_token_counts_beside_the_configs(path):
    with Generator(path, "cpu", tokenizer=make("metaspace", eos_token="<|im_end|>")) as generator:
        assert generator.generate("a", logit_bias={2: 99}).token_ids == [2]


@pytest.mark.parametrize("time_last", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_nvrtc_compiles_the_kernels(dtype, time_last):
    pytest.importorskip("cuda.bindings", reason="cuda-python has no build for this platform")
    from trtgen.exports.on_gpu import kernel_source

    ids = Tensor(np.dtype("int32"), (-1, -1))
    past = Tensor(DTYPES[dtype], (-1, 4, 16, -1) if time_last else (-1, 4, -1, 16))
    inputs = {"input_ids": ids, "position_ids": ids, "attention_mask": ids, "past": past}
    signature = Signature(inputs, {"logits": Tensor(DTYPES[dtype], (-1, -1, 9)), "present": past})
    assert b"before" in kernel_source(signature).build(H100).code


def test_other_types_and_only_the_last_logits(source, original, device, tmp_path):
    def edit(graph):
        for name, kind in ("input_ids", TensorProto.INT32), ("attention_mask", TensorProto.FLOAT16):
            value(graph, name).type.tensor_type.elem_type = kind
            cast = helper.make_node("Cast", [name], [f"{name}64"], to=TensorProto.INT64)
            replace_input(graph, name, cast)
        next(node for node in graph.node if node.output == ["logits"]).output[0] = "all"
        last = helper.make_node("Gather", ["all", "last"], ["logits"], axis=1)
        graph.node.extend([constant("last", -1), last])
        del value(graph, "logits").type.tensor_type.shape.dim[1]

    usual_export.export(source, DTYPES["float16"], tmp_path / "half.onnx")
    prompt = random_tokens(9)
    with Generator(edited(tmp_path / "half.onnx", tmp_path, edit), device, **SMALL) as generator:
        assert relative_error(generator.logits(prompt), logits_of(original, prompt)) < 1e-2
        assert generator.generate(prompt, max_new_tokens=1).token_ids == [
            generator.logits(prompt)[-1].argmax()
        ]


def an_unknown_input(graph):
    graph.input.append(helper.make_tensor_value_info("token_type_ids", TensorProto.INT64, [1]))


def a_fixed_past(graph):
    for axis in value(graph, "past").type.tensor_type.shape.dim:
        axis.dim_value = axis.dim_value or 1


def positions_from_the_length_of_the_past(graph):
    replace_input(
        graph,
        "position_ids",
        constant("one", 1),
        helper.make_node("Min", ["position_ids", "one"], ["small"]),
        helper.make_node("Shape", ["past"], ["old"], start=3, end=4),
        helper.make_node("Add", ["small", "old"], ["guessed"]),
    )


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (an_unknown_input, "token_type_ids is not a past"),
        (a_fixed_past, "needs one for time"),
        (
            positions_from_the_length_of_the_past,
            "ignores position_ids.*cached steps differ from a prompt",
        ),
    ],
)
def test_an_export_that_cannot_be_driven_is_refused(path, edit, reason, device, tmp_path):
    with pytest.raises(TrtgenError, match=f"{reason}.*optimum-cli export"):
        Generator(edited(path, tmp_path, edit), device, **SMALL)


def test_profiles_set_the_limits(path):
    export = Export(path, None, None, None)
    signature = export.onnx
    least, most = (signature.input_shapes(Shape(*s)) for s in [(1, 1, 2), (2, 50, 400)])
    profile = {name: (least[name], most[name]) for name in least}
    shapes = export.shapes(signature, [profile])
    assert (shapes.max_batch, shapes.max_context, shapes.chunk) == (2, 351, 50)
    with pytest.raises(TrtgenError, match=r"no profile .*attention_mask \[1, 500\].*Lower max_con"):
        Export(path, None, 500, None).shapes(signature, [profile])
    prompts_only = deepcopy(profile) | {"input_ids": ((1, 8), (1, 50))}
    with pytest.raises(TrtgenError, match=r"no profile of it allows input_ids \[1, 1\]"):
        export.shapes(signature, [prompts_only])


def test_files_and_arguments_that_cannot_be_used(path, tiny_engine, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(path.read_bytes()[:999])
    (tmp_path / "alone.onnx").write_bytes(path.read_bytes())
    (tmp_path / "model.engine").write_bytes(b"plan")
    for name, message in {
        "absent.onnx": "no file",
        "cut.onnx": "not a whole ONNX file",
        "alone.onnx": "keeps weights in .*weight.*missing",
        "model.engine": "only on a GPU",
    }.items():
        with pytest.raises(TrtgenError, match=message):
            Generator(tmp_path / name, "cpu")
    with pytest.raises(ValueError, match="tokenizer must be"):
        Generator(path, "cpu", tokenizer=5)
    with pytest.raises(ValueError, match="is for ONNX files"):
        Generator(tiny_engine, "cpu", tokenizer=path.parent)
    with pytest.raises(ValueError, match="not exports"):
        Generator(path, "cpu", dtype="float16")


def test_a_plan_builds_for_optimums_export(optimum_export):
    pytest.importorskip("tensorrt_rtx", reason="TensorRT-RTX has no build for this platform")
    from trtgen.exports.plan import export_recipe

    assert export_recipe(Export(optimum_export, None, None, None)).build(H100).engine


@pytest.fixture(scope="module")
def plan(path, source):
    path.with_suffix(".engine").write_bytes(usual_export.build_plan(path, source.config, 16, 50))
    return path.with_suffix(".engine")


@pytest.mark.gpu
def test_a_plan_file_and_an_engine_object(plan, original, capfd):
    from trtgen.executor.cuda.driver import Gpu

    trt, prompt = tensorrt.library(), random_tokens(37)
    with closing(Gpu(0)) as gpu, gpu:
        runtime = trt.Runtime(trt.Logger())
        engine = runtime.deserialize_cuda_engine(plan.read_bytes())
        for given in (plan, plan, engine, engine):  # the second times: cached, and still usable
            with Generator(given, "cuda") as generator:
                assert (generator.max_context, generator.max_batch) == (50, 1)
                assert_greedy(original, prompt, generator.generate(prompt).token_ids)
        del given, engine
    assert "2 profiles" not in "".join(capfd.readouterr())  # TensorRT warns if asked about just one


@pytest.mark.gpu
def test_a_profile_that_is_too_small_and_a_plan_of_another_version(plan, tmp_path):
    with pytest.raises(TrtgenError, match="no profile"):
        Generator(plan, "cuda", max_context=51)
    content = bytearray(plan.read_bytes())
    content[8] -= 1  # the header's version of the format
    (tmp_path / "old.engine").write_bytes(content)
    with pytest.raises(TrtgenError, match="runs only on the TensorRT flavour and version"):
        Generator(tmp_path / "old.engine", "cuda")

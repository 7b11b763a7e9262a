"""What is particular to the CUDA executor."""

import gc
import subprocess
import sys
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from tests.checkpoints import assert_greedy, random_tokens, save, tiny_model
from tests.loaders import few_buckets, with_plans
from trtgen import DeviceError, Generator, TrtgenError, build
from trtgen.backends import tensorrt
from trtgen.engine.folder import Engine
from trtgen.graph.builder import DTYPES
from trtgen.models.checkpoint import Checkpoint

from peers import usual_export

pytest.importorskip("cuda.bindings", reason="cuda-python has no build for this platform")

from trtgen.executor.cuda import capture, driver, staging
from trtgen.executor.cuda.executor import MAX_SCORING_STEPS
from trtgen.executor.cuda.runner import step_recipes
from trtgen.kernels.compile import Target
from trtgen.kernels.sampling.sampler import scorer
from trtgen.kernels.slots.source import MAX_INPUTS, speculation_source
from trtgen.kernels.span import Span, own_blocks
from trtgen.step.batch import Batch

STEADY_CALLS = {
    *("cuCtxPushCurrent", "cuGraphLaunch", "cuEventRecord", "cuEventQuery"),
    "cuEventSynchronize",
}


@pytest.mark.parametrize("capability", [80, 90, 120])
def test_nvrtc_compiles_the_kernels(capability):
    recipes = step_recipes(50257) | {"accept": speculation_source(50257, 50304)}
    for name, recipe in recipes.items():
        assert name.encode() in recipe.build(Target("", capability, 1, 0)).code


@pytest.mark.gpu
@pytest.mark.alone
def test_nothing_is_allocated_compiled_or_reshaped_after_warm_up(tiny_engine):
    """It watches every driver call and every Python file while all buckets and options run."""
    calls, files, packages, graphs = set(), set(), set(), set()

    def watch(frame, event, _):
        files.add(frame.f_code.co_filename)
        packages.add(frame.f_globals.get("__name__", "").partition(".")[0])
        if event == "call" and frame.f_code is driver.call.__code__:
            assert frame.f_locals["function"].__name__ == "cuEventSynchronize"  # it frees the GIL
            calls.add(frame.f_locals["function"].__name__)
        if event == "call" and frame.f_code is driver.call_holding_gil.__code__:
            calls.add(name := frame.f_locals["name"])
            if name == "cuGraphLaunch":
                graphs.add(frame.f_locals["handles"][0])

    mixes = [
        {},
        {"temperature": 1, "top_p": 0.9, "top_k": 5},
        {"logprobs": 4, "logit_bias": {1: 2}},
    ]
    with Generator(tiny_engine, "cuda") as generator, closing(driver.Gpu(0)) as gpu, gpu:
        used = memory_in_use()
        sys.setprofile(watch)
        try:
            for length in (2, *range(1, 600, 13)):
                for rows, options in enumerate(mixes, 1):
                    prompts = [
                        random_tokens(length, 9 * length + 3 * rows + n) for n in range(rows)
                    ]
                    generator.generate(prompts, max_new_tokens=20, **options)
        finally:
            sys.setprofile(None)
        assert memory_in_use() == used
    assert calls <= STEADY_CALLS
    assert len(graphs) > len(generator._loop.executor.limits.buckets)
    assert "torch" not in packages and not any(f.startswith(tensorrt.__path__[0]) for f in files)


@pytest.mark.gpu
def test_packets_wrap_around_the_ring_and_wait_for_room(tiny_engine, model, monkeypatch):
    """Each request's penalties are a packet of their own, and together they overfill the ring."""
    monkeypatch.setattr(staging, "MIN_RING_WORDS", 1)
    prompts, bias = [random_tokens(70, seed) for seed in range(200)], dict.fromkeys(range(211), 1)
    with Generator(tiny_engine, "cuda", max_batch=64) as generator:
        results = generator.generate(prompts, max_new_tokens=4, logit_bias=bias)
        buffer = generator._loop.executor._staging
        assert buffer.words_sent > 3 * buffer._ring_words
    for prompt, result in zip(prompts[::7], results[::7], strict=True):
        assert_greedy(model, prompt, result.token_ids)


@pytest.mark.gpu
def test_a_full_queue_of_scoring_steps_loses_no_result(tiny_engine):
    with Generator(tiny_engine, "cuda") as generator:
        executor, queued = generator._loop.executor, []
        assert 0 < executor.scoring_seconds(1, 0) < 1
        for seed in range(3 * MAX_SCORING_STEPS):
            if seed == 2 * MAX_SCORING_STEPS:  # one place is free again
                assert [s.token for s in executor.collect().samples] == queued.pop(0)
            wide = executor.extra_scoring_rows() > 0
            assert wide == (seed < MAX_SCORING_STEPS or seed == 2 * MAX_SCORING_STEPS)
            count = executor.limits.max_rows + 9 * wide
            queued.append(tokens := random_tokens(count, seed))
            span = Span(tokens, 0, own_blocks(count), count, 0, scorer(0), targets=tokens)
            executor.submit(Batch([span], scores_in_passes=wide))
        assert [[s.token for s in executor.collect().samples] for _ in queued] == queued


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
@few_buckets((1, 64, 512))
def test_a_long_prompt_repeats_to_the_bit_in_layers_of_real_size(family, tmp_path):
    """TensorRT picks other kernels for these sizes, and a race shows as a changing result."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32}
    sizes |= {"num_key_value_heads": 8} if family == "llama" else {}
    model = tiny_model(family, num_hidden_layers=3, std=0.02, **sizes)
    engine = build(save(model, tmp_path / "model"), max_context=576, max_batch=1)
    with Generator(engine, "cuda", reuse_cache=False) as generator:
        first, *others = generator.generate([random_tokens(512)] * 30, max_new_tokens=2, logprobs=5)
    assert others == [first] * 29


@pytest.mark.gpu
@few_buckets((1, 64))
def test_the_low_power_lowering_gives_the_logits_of_the_fused_one(tmp_path, monkeypatch):
    sizes = {"hidden_size": 4096, "intermediate_size": 256, "num_attention_heads": 32}
    model = tiny_model("qwen2", num_hidden_layers=2, num_key_value_heads=8, std=0.02, **sizes)
    engine = build(save(model, tmp_path / "model"), max_context=64, max_batch=1)
    logits = []
    for min_bandwidth in 0, np.inf:
        monkeypatch.setattr("trtgen.graph.low_power.MIN_BANDWIDTH", min_bandwidth)
        with Generator(engine, "cuda") as generator:
            logits.append(generator.logits([5]))
    assert np.linalg.norm(logits[0] - logits[1]) / np.linalg.norm(logits[1]) < 3e-3


@pytest.mark.gpu
def test_each_matrix_is_marked_for_the_kernel_that_reads_it(tiny_engine, monkeypatch):
    graphs, find_nodes = [], capture.nodes
    monkeypatch.setattr(capture, "nodes", lambda graph: graphs.append(graph) or find_nodes(graph))
    with Generator(tiny_engine, "cuda"), closing(driver.Gpu(0)) as gpu, gpu:
        if not gpu.largest_hint:
            pytest.skip("this GPU takes no hints")
        read = partial(driver.call, driver.cu.cuGraphKernelNodeGetAttribute)
        values = [read(node, capture.HINT) for node in find_nodes(graphs[0])]  # a decode step
    sizes = {value.accessPolicyWindow.num_bytes for value in values}
    weights = Engine(tiny_engine).weights
    starts = {weights.matrix_bytes - size for size in sizes}  # all end where the vectors begin
    names = [name for name in weights if name.endswith(("qkv.weight", "down.weight"))]
    assert names and starts >= {weights.offsets[name] for name in names}


@pytest.mark.gpu
def test_ctrl_c_while_restoring_fast_launches_leaves_no_context_behind(monkeypatch):
    create, current = driver.cu.cuCtxCreate, partial(driver.call, driver.cu.cuCtxGetCurrent)

    def interrupted(*arguments):
        driver.call(create, *arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(driver.cu, "cuCtxCreate", interrupted)
    with closing(driver.Gpu(0)) as gpu, gpu:
        ours = int(current())
        with pytest.raises(KeyboardInterrupt):
            gpu.restore_fast_launches()
        assert int(current()) == ours


@pytest.mark.gpu
@pytest.mark.alone
def test_closing_or_dropping_a_generator_frees_the_gpu(tiny_engine):
    with closing(driver.Gpu(0)) as gpu, gpu:
        for _ in range(2):  # TensorRT keeps the kernels of new plans, and of saved ones
            Generator(tiny_engine, "cuda").close()
        before = memory_in_use()
        generator = Generator(tiny_engine, "cuda")
        assert memory_in_use() > before
        generator.close()
        assert memory_in_use() == before
        for _ in range(20):  # the driver counts in steps of 2 MiB, which hide a small leak
            Generator(tiny_engine, "cuda").generate([5], max_new_tokens=3)
        gc.collect()
        assert memory_in_use() == before


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("given", ["file", "object"])
def test_closing_an_export_frees_the_weights_in_its_plan(given, tiny_engine, tmp_path):
    original = tiny_model("gpt2", vocab_size=200_000)  # 49 MiB
    source = Checkpoint(str(save(original, tmp_path)))
    onnx, plan = tmp_path / "model.onnx", tmp_path / "model.engine"
    usual_export.export(source, DTYPES["float32"], onnx)
    plan.write_bytes(usual_export.build_plan(onnx, source.config, 16, 50))

    def memory_after(loads):
        for _ in range(loads):
            engine = plan if given == "file" else runtime.deserialize_cuda_engine(plan.read_bytes())
            with Generator(engine, "cuda") as generator:
                assert_greedy(original, [7], generator.generate([7], max_new_tokens=3).token_ids)
        del engine, generator
        gc.collect()
        return memory_in_use()

    with closing(driver.Gpu(0)) as gpu, gpu:
        runtime = tensorrt.library().Runtime(tensorrt.library().Logger())
        Generator(tiny_engine, "cuda").close()
        before, kept = memory_in_use(), memory_after(2)
        assert kept - before < 16 * 2**20
        assert memory_after(10) == kept


@pytest.mark.gpu
def test_kept_kernels_outlive_their_cuda_context(tiny_engine, model):
    """In a process of its own, where nothing else holds the context between the generators."""
    with_plans(tiny_engine, "cuda")
    program = f"""
import trtgen
for _ in range(3):
    with trtgen.Generator({str(tiny_engine)!r}, "cuda") as generator:
        print(*generator.generate([7], max_new_tokens=9).token_ids)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    answers = [list(map(int, line.split())) for line in done.stdout.splitlines()]
    assert answers == [answers[0]] * 3
    assert_greedy(model, [7], answers[0])


def test_a_gpu_that_does_not_open_is_a_device_error():
    with pytest.raises(DeviceError, match="Opening GPU 999 failed"):
        driver.Gpu(999)


def memory_in_use():
    """The GPU's memory in use. No other process may use the GPU meanwhile."""
    free, total = driver.call(driver.cu.cuMemGetInfo)
    return total - free


def test_more_inputs_than_the_kernel_takes_are_refused():
    sizes = {"tokens": 1} | {f"work list {index}": 1 for index in range(MAX_INPUTS)}
    with pytest.raises(TrtgenError, match=f"need {MAX_INPUTS + 2} inputs"):
        staging.StagingBuffer(gpu=None, module=None, input_sizes=sizes, num_slots=1)

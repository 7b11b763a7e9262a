"""New weights for a loaded model, and sleeping and waking."""

import asyncio
import json
import threading
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.checkpoints import (
    CONFIGS,
    DERIVED_CONFIGS,
    SPECIAL_CONFIGS,
    assert_greedy,
    logits_of,
    random_tokens,
    save,
    tiny_model,
    with_permuted_axes,
)
from tests.loaders import FEW_SIZES, LOADERS, each_way, running_ahead
from tests.quantizing import quantized
from trtgen import Generator, TrtgenError, build
from trtgen.core.loop import Loop
from trtgen.engine.family import family_of, hf_config_of
from trtgen.engine.folder import Engine
from trtgen.engine.update import WeightUpdate
from trtgen.executor.checks import replay
from trtgen.executor.cpu.weights import write_update
from trtgen.graph.builder import DTYPES
from trtgen.live_weights import LiveWeights
from trtgen.models.checkpoint import Checkpoint
from trtgen.models.state_dict import StateDict
from trtgen.step.model import Model, ModelWeights

from harness.small_card import free_gpu_bytes, small_card
from peers import usual_export

PROMPT = random_tokens(150)
UP = "model.layers.1.mlp.up_proj.weight"
SMALL = {"max_context": 192, "max_batch": 2}


@pytest.fixture(scope="module")
def trained():
    return tiny_model("llama", seed=1)


@pytest.fixture
def generator(tiny_engine, device):
    with running_ahead(tiny_engine, device, **SMALL) as generator:
        yield generator


def as_arrays(model):
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def for_device(model, device):
    """Return the state dict on the GPU, if the test runs there and torch can use it."""
    on_gpu = device == "cuda" and torch.cuda.is_available()
    return {name: x.cuda() if on_gpu else x for name, x in model.state_dict().items()}


def assert_answers_as(generator, model):
    assert_greedy(model, PROMPT, generator.generate(PROMPT, max_new_tokens=12).token_ids)


def converted(engine, tensors):
    """Return the weights that an update writes, in an engine's layout, starting from zeros."""
    arrays = engine.weights.arrays_in(np.zeros(engine.weights.size, np.uint8))
    manifest = engine.manifest
    state = StateDict(tensors, engine.config, family_of(manifest), hf_config_of(manifest))
    model = Model(ModelWeights(engine.config, engine.precision, arrays))
    write_update(model, engine.precision, WeightUpdate(state, manifest))
    return arrays


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in CONFIGS | DERIVED_CONFIGS | SPECIAL_CONFIGS),
        *(("llama", {"quantize": each}) for each in ("int4", "int8", "fp8")),
        ("gpt2", {"quantize": "int8"}),
        ("qwen3_moe", {"quantize": "int4"}),
    ],
)
def test_an_update_writes_what_a_build_writes(family, settings, tmp_path):
    model = tiny_model(family)
    engine = Engine(build(save(model, tmp_path / "model"), tmp_path / "engine", **settings))
    built = engine.weights.load()
    from_numpy = converted(engine, as_arrays(model))
    from_torch = converted(engine, model.state_dict())
    for name, expected in built.items():
        np.testing.assert_array_equal(from_numpy[name], expected, name)
        if expected.dtype == np.float32 and name.startswith(("head.", "embedding.")):
            # torch adds up the LM head's mean row in another order.
            np.testing.assert_allclose(from_torch[name], expected, rtol=0, atol=1e-7, err_msg=name)
        else:
            np.testing.assert_array_equal(from_torch[name], expected, name)


@pytest.mark.parametrize("family", CONFIGS | DERIVED_CONFIGS | SPECIAL_CONFIGS)
def test_a_tensor_with_its_axes_in_another_order_is_refused(family, tmp_path):
    model = tiny_model(family)
    checkpoint = Checkpoint(str(save(model, tmp_path)))
    hf_config = json.loads((tmp_path / "config.json").read_text())
    arrays = as_arrays(model)
    for name, wrong in with_permuted_axes(arrays):
        with pytest.raises(TrtgenError, match=r"not fit|differs"):
            state = StateDict(
                arrays | {name: wrong}, checkpoint.config, checkpoint.family, hf_config
            )
            for weight in state.names:
                state.arranged(weight)
            pytest.fail(f"{name} was taken as {wrong.shape}.")


def test_new_weights_answer_at_once_and_the_folder_keeps_the_old(
    generator, tiny_engine, model, trained, device
):
    assert_answers_as(generator, model)  # This leaves the prompt in the prefix cache.
    generator.update_weights(for_device(trained, device))
    assert_answers_as(generator, trained)
    with Generator(tiny_engine, "cpu") as fresh:
        assert_answers_as(fresh, model)
    generator.update_weights(iter(as_arrays(model).items()))
    assert_answers_as(generator, model)
    generator.update_weights((f"module._orig_mod.{n}", x) for n, x in trained.named_parameters())
    assert_answers_as(generator, trained)


def test_layers_may_be_wrapped_one_by_one(generator, trained):
    wrapped = tiny_model("llama", seed=1)
    layers = wrapped.model.layers
    for index, layer in enumerate(layers):
        layers[index] = torch.compile(checkpoint_wrapper(layer), backend="eager")
    generator.update_weights(wrapped.named_parameters())
    assert_answers_as(generator, trained)


def test_some_weights_can_be_updated_alone(generator, trained):
    mixed = tiny_model("llama")
    some = {name: x for name, x in trained.state_dict().items() if "1.self_attn" in name}
    mixed.load_state_dict(some, strict=False)
    generator.update_weights(some)
    assert_answers_as(generator, mixed)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_cpu_widens_new_weights_as_it_does_an_engines(quantize, tmp_path):
    old, new = (tiny_model("gpt2", seed).to(torch.bfloat16) for seed in (0, 1))
    with (
        Generator(save(old, tmp_path / "old"), "cpu", quantize=quantize) as updated,
        Generator(save(new, tmp_path / "new"), "cpu", quantize=quantize) as rebuilt,
    ):
        updated.update_weights(new.state_dict())
        np.testing.assert_array_equal(updated.logits(PROMPT), rebuilt.logits(PROMPT))


@pytest.mark.parametrize(
    ("loader", "family"), each_way(["gpt_neox"], ways=["gpu-lowering", "cuda"])
)
def test_derived_tables_and_a_host_embedding_follow_an_update(loader, family, tmp_path):
    """This model fuses its LayerNorms into the GEMVs of a step with one token."""
    first, second, third = (tiny_model(family, seed) for seed in range(3))
    engine = Engine(build(save(first, tmp_path / "model"), tmp_path / "engine", dtype="float32"))
    limits = replace(loader.limits(engine), sizes=FEW_SIZES, max_batch=2, host_embedding=True)
    executor = loader.executor(engine, limits)
    executor.limits = replace(executor.limits, sizes=FEW_SIZES)
    assert executor.limits.host_embedding

    def assert_logits_of(model):
        expected = logits_of(model, PROMPT)
        for _, step in replay(executor, PROMPT):
            for position, logits in step:
                np.testing.assert_allclose(logits, expected[position], atol=2e-3)

    with closing(Loop(executor)) as loop:
        live = LiveWeights(loop, engine.manifest)
        live.update(for_device(second, "cuda" if loader is LOADERS["cuda"] else "cpu"))
        assert_logits_of(second)
        live.sleep()
        live.update(as_arrays(third))
        live.wake()
        assert_logits_of(third)


def with_value(tensor, value):
    changed = tensor.clone()
    changed[-1, -1] = value
    return changed


def reusing_a_buffer(tensors):
    buffer = torch.empty(64)
    return ((name, buffer.copy_(x)) for name, x in tensors.items() if "norm" in name)


BAD_UPDATES = {
    "has no tensor 'model.extra.weight'": lambda x: x | {"model.extra.weight": x[UP]},
    "has no tensor 'model.layers.2": lambda x: x | {UP.replace("1", "2"): x[UP]},
    "Merge a LoRA adapter": lambda x: x | {UP.replace("weight", "lora_A.weight"): x[UP]},
    rf"{UP} \[64, 96\] does not fit": lambda x: x | {UP: x[UP].T},
    r"k_proj.weight \[32\].* does not fit": lambda x: (
        x | {"model.layers.0.self_attn.k_proj.weight": torch.ones(32)}
    ),
    f"{UP} holds NaN": lambda x: x | {UP: with_value(x[UP], torch.nan)},
    f"{UP} holds NaN or inf": lambda x: x | {UP: with_value(x[UP], -torch.inf).numpy()},
    f"{UP} overflows float32": lambda x: x | {UP: with_value(x[UP].double(), 1e300)},
    "not torch.int32": lambda x: x | {UP: x[UP].int()},
    "is a list": lambda x: x | {UP: x[UP].tolist()},
    "whole tensor with its values": lambda x: x | {UP: x[UP].to("meta")},
    "must come together with .*k_proj": lambda x: {n: x[n] for n in x if "k_proj" not in n},
    "is given twice": lambda x: [*x.items(), (UP, x[UP])],
    "in the same memory": reusing_a_buffer,
    "none of the model's weights": lambda x: {},
    "one item is a Tensor": lambda x: x.values(),
    "not NoneType": lambda x: None,
}


def test_a_bad_update_is_refused_by_name_and_changes_nothing(generator, trained):
    before = generator.logits(PROMPT)
    for message, spoil in BAD_UPDATES.items():
        with pytest.raises(ValueError, match=message):
            generator.update_weights(spoil(dict(trained.state_dict())))
    np.testing.assert_array_equal(generator.logits(PROMPT), before)


def test_what_depends_on_the_model_is_refused_too(tmp_path):
    model = tiny_model("granite")
    engine = Engine(build(save(model, tmp_path / "granite"), tmp_path / "engine", dtype="float16"))
    tensors = dict(model.state_dict())
    with pytest.raises(ValueError, match=r"lm_head.weight differs from .* ties the two"):
        converted(engine, tensors | {"lm_head.weight": tensors["lm_head.weight"] + 1})
    head = torch.full((211, 64), 60_000.0)
    head[0] *= -1  # This row is out of range only once the mean row is subtracted.
    for tensor in head, head.numpy():
        with pytest.raises(TrtgenError, match="overflows float16"):
            converted(engine, {"lm_head.weight": tensor})

    model = tiny_model("phi")
    engine = Engine(build(save(model, tmp_path / "phi"), tmp_path / "engine"))
    with pytest.raises(ValueError, match=r"lm_head.bias must come together with final_layernorm"):
        converted(engine, {"lm_head.bias": model.lm_head.bias})


def test_packed_checkpoints_and_exports_are_refused(model, tmp_path):
    with Generator(quantized(save(model, tmp_path / "packed"), "gptq"), "cpu") as generator:
        with pytest.raises(ValueError, match="has the packing of a quantized checkpoint"):
            generator.update_weights(model.state_dict())
        generator.update_weights({"lm_head.weight": torch.zeros(211, 64)})
        assert not generator.logits(PROMPT).any()

    gpt2 = Checkpoint(str(save(tiny_model("gpt2"), tmp_path / "gpt2")))
    usual_export.export(gpt2, DTYPES["float32"], gpt2.folder / "model.onnx")
    with Generator(gpt2.folder / "model.onnx", "cpu") as generator:
        for method in generator.sleep, partial(generator.update_weights, {}):
            with pytest.raises(TrtgenError, match="not exports"):
                method()
        assert generator.generate([1], max_new_tokens=1).token_ids


def test_an_update_that_is_cut_short_must_be_repeated(generator, trained, monkeypatch):
    blocks = WeightUpdate.blocks

    def interrupted(update):
        yield next(blocks(update))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(WeightUpdate, "blocks", interrupted)
        generator.update_weights(trained.state_dict())
    generator.update_weights({UP: trained.state_dict()[UP]})
    with pytest.raises(TrtgenError, match="half written"):
        generator.generate(PROMPT)
    generator.update_weights(trained.state_dict())
    assert_answers_as(generator, trained)


def test_a_running_stream_keeps_the_old_weights(generator, model, trained):
    stream = generator.stream(PROMPT, max_new_tokens=30)
    first = next(stream)
    generator.update_weights(trained.state_dict())
    assert_answers_as(generator, trained)
    tokens = [chunk.token_id for chunk in (first, *stream)]
    assert len(tokens) == 30
    assert_greedy(model, PROMPT, tokens)


def test_no_answer_of_busy_threads_and_tasks_mixes_two_versions(generator, model, trained):
    def answer():
        return tuple(generator.generate(PROMPT, max_new_tokens=6).token_ids)

    def in_asyncio():
        return tuple(asyncio.run(generator.agenerate(PROMPT, max_new_tokens=6)).token_ids)

    def ask_until_done(ask):
        while not done.is_set():
            answers.append(ask())

    answers = []
    expected = set()
    done = threading.Event()
    threads = [threading.Thread(target=ask_until_done, args=[ask]) for ask in (answer, in_asyncio)]
    for thread in threads:
        thread.start()
    try:
        for version in [trained, model] * 5:
            generator.update_weights(version.state_dict())
            expected.add(answer())
        assert all(thread.is_alive() for thread in threads)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert len(expected) == 2 and answers and set(answers) <= expected


def test_a_sleeping_generator_refuses_requests_and_wakes_with_its_latest_weights(
    generator, model, trained, device
):
    generator.wake()
    generator.update_weights(for_device(trained, device))
    assert_answers_as(generator, trained)
    generator.sleep()
    generator.sleep()
    for request in generator.generate, generator.logits, generator.stream:
        with pytest.raises(TrtgenError, match=r"asleep. Call wake\(\)"):
            request(PROMPT)
    generator.wake()
    assert_answers_as(generator, trained)

    generator.sleep()
    generator.update_weights(for_device(model, device))
    generator.wake()
    assert_answers_as(generator, model)

    generator.sleep()
    generator.close()
    for method in generator.sleep, generator.wake:
        with pytest.raises(TrtgenError, match="closed"):
            method()


def test_sleep_lets_a_task_of_its_own_event_loop_finish(generator, model):
    async def main():
        task = asyncio.create_task(generator.agenerate(PROMPT, max_new_tokens=30))
        while not generator._loop.num_requests:
            await asyncio.sleep(0)
        generator.sleep()
        return await task

    assert_greedy(model, PROMPT, asyncio.run(main()).token_ids)


def test_a_draft_model_survives_an_update_and_a_sleep(tiny_engine, model, trained, device):
    settings = {"speculate": tiny_engine, "num_draft_tokens": 3, **SMALL}
    with Generator(tiny_engine, device, **settings) as generator:
        generator.update_weights(trained.state_dict())
        assert_answers_as(generator, trained)
        generator.update_weights(model.state_dict())
        generator.sleep()
        generator.wake()
        before = generator._loop.stats()
        assert_answers_as(generator, model)
        after = generator._loop.stats()
    num_drafts = after.num_draft_tokens - before.num_draft_tokens
    assert after.num_accepted_tokens - before.num_accepted_tokens > num_drafts / 2 > 0


@pytest.mark.gpu
@pytest.mark.alone
def test_sleep_frees_the_gpu_and_a_wake_without_memory_can_be_tried_again(tiny_engine, model):
    with Generator(tiny_engine, "cuda", kv_cache_memory=2**30, **SMALL) as generator:
        awake = free_gpu_bytes()
        generator.sleep()
        assert free_gpu_bytes() - awake >= 2**30 - 2**21
        with small_card(2**29), pytest.raises(TrtgenError, match=r"wake needs 1.* try again"):
            generator.wake()
        with pytest.raises(TrtgenError, match="asleep"):
            generator.generate(PROMPT)
        generator.wake()
        assert_answers_as(generator, model)

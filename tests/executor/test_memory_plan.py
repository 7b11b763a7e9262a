"""The defaults on small cards, computed from the configs of real models."""

from functools import cache

import numpy as np
import pytest

from tests.checkpoints import logits_of, random_tokens, save, tiny_model
from tests.loaders import LOADERS, opened
from trtgen import TrtgenError, build
from trtgen.engine.folder import Engine
from trtgen.executor.checks import replay
from trtgen.executor.kv_cache_size import with_kv_cache
from trtgen.executor.limits import Limits
from trtgen.executor.memory_plan import MIN_CONTEXT, plan_memory
from trtgen.executor.sizing import Sizing
from trtgen.graph.builder import DTYPES
from trtgen.graph.inputs import Precision, matrix_shapes
from trtgen.graph.packing import Packing
from trtgen.models.catalog import describe
from trtgen.models.quantized.catalog import split_config
from trtgen.step.model import Model, ModelWeights
from trtgen.step.stages import StepStages

from harness.checkpoints import shape
from harness.small_card import GIB, small_card

CUDA_CONTEXT = GIB // 2  # A process has made its context before trtgen asks what is free.
AWQ = Packing("uint4", 128, "float16", zero=None)
SYMMETRIC = Packing("uint4", 128, "float16", zero=8)
MXFP4 = Packing("e2m1", 32, "bfloat16")
MODELS = {  # Each has its config, its packing, and what the names of packed matrices contain.
    "qwen3-8b": (shape("qwen3-8b-int4"), AWQ, "layers."),
    "llama-8b": (shape("llama-8b"), SYMMETRIC, "layers."),
    "gpt-oss-20b": (shape("gpt-oss-20b"), MXFP4, ".experts_"),
    "llama-1b": (shape("llama-1b"), None, "nothing"),
}


@cache
def stages_of(name):
    hf_config, packing, part = MODELS[name]
    family, config = describe(split_config(hf_config)[0])
    packings = {module: packing for module in matrix_shapes(config) if part in module}
    return StepStages(Model(ModelWeights(config, Precision(DTYPES[family.dtype], packings), {})))


def fitted(name, free, kv_cache_memory=None, **chosen):
    stages = stages_of(name)
    wanted = Limits.of_model(stages.target.config, **chosen)
    plan = plan_memory(stages, wanted, kv_cache_memory, int(free))
    return plan.with_kv_cache(stages, kv_cache_memory, int(free))


@pytest.mark.parametrize("kv_cache_memory", [None, 0.9])
@pytest.mark.parametrize(
    ("name", "free", "context"), [("qwen3-8b", 6.9, 8192), ("gpt-oss-20b", 14.6, 16384)]
)
def test_popular_models_get_a_useful_context_on_small_cards(name, free, context, kv_cache_memory):
    assert fitted(name, free * GIB - CUDA_CONTEXT, kv_cache_memory).max_context >= context


def test_the_estimate_covers_a_measured_load():
    """On an H100 this load took 7.95 GiB, when the sampler's scores had memory of their own."""
    stages = stages_of("llama-8b")
    limits = Limits.of_model(stages.target.config, max_context=8192)
    footprint = plan_memory(stages, limits, GIB, 80 * GIB).footprint
    assert 7.95 <= (CUDA_CONTEXT + sum(footprint) + GIB) / GIB <= 8.2


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("kv_cache_memory", [None, 0.9, 0.01, GIB])
def test_a_large_card_keeps_every_default(name, kv_cache_memory):
    stages = stages_of(name)
    wanted = Limits.of_model(stages.target.config)
    plan = plan_memory(stages, wanted, kv_cache_memory, 80 * GIB)
    arguments = wanted, kv_cache_memory, stages.block_bytes(), 60 * GIB
    assert plan.limits == wanted
    assert with_kv_cache(*arguments, plan.margins) == with_kv_cache(*arguments)


def test_the_batch_goes_first_then_the_embedding_and_last_the_context():
    outcomes = [fitted("qwen3-8b", tenths / 10 * GIB) for tenths in range(120, 55, -2)]
    order = [
        (limits.max_context < MIN_CONTEXT, limits.host_embedding, -limits.max_batch)
        for limits in outcomes
    ]
    assert order == sorted(order)
    assert {(False, False, -256), (False, False, -128), (True, True, -32)} <= set(order)
    assert outcomes[-1].max_tokens == 512


def test_chosen_limits_and_a_tied_embedding_stay():
    limits = fitted("qwen3-8b", 8 * GIB, max_batch=600)
    assert limits.max_batch == 600 and limits.max_rows == limits.max_tokens == 1024
    limits = fitted("qwen3-8b", 7 * GIB, max_context=10_000)
    assert limits.max_context == 10_000 and limits.max_batch < 256
    limits = fitted("llama-1b", 3 * GIB)
    assert limits.max_context < MIN_CONTEXT and not limits.host_embedding


def test_the_notice_shows_what_takes_how_much_and_what_would_help(caplog):
    stages = stages_of("qwen3-8b")
    sizing = Sizing(None)
    limits = sizing.fit_gpu(stages, Limits.of_model(stages.target.config), int(6.9 * GIB))
    sizing.size_kv_cache(limits, stages.block_bytes(), 2 * GIB)
    (notice,) = caplog.messages
    assert "max_context is 13056 and not 40960; max_batch is 32 and not 256" in notice
    assert "embedding stays in host memory" in notice and "had 6.9 GiB free" in notice
    assert "weights 4.55 GiB, sampler" in notice and "KV cache 1.79 GiB" in notice
    assert 'quantize="int4"' in notice and "lower max_batch" not in notice


@pytest.mark.parametrize(
    ("free", "chosen", "message"),
    [
        (4, {}, "does not fit .* 4 GiB free.* weights 4.55 GiB.* quantize"),
        (7, {"max_context": 40960}, "KV cache of 5.62 GiB.* weights 4.55 GiB.* lower max_context"),
        (6, {"max_batch": 1024}, "does not fit .* sampler 1.74 GiB.* lower max_batch"),
    ],
)
def test_a_refusal_shows_them_too(free, chosen, message):
    stages = stages_of("qwen3-8b")
    with pytest.raises(TrtgenError, match=message):
        Sizing(None).fit_gpu(stages, Limits.of_model(stages.target.config, **chosen), free * GIB)


@pytest.mark.gpu
@pytest.mark.alone
def test_a_small_card_lowers_the_defaults_and_answers_right(tmp_path, caplog):
    """The KV cache of a whole context would take 1 GiB, which is all that is free."""
    sizes = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 64}
    sizes |= {"num_hidden_layers": 8, "max_position_embeddings": 16384}
    model = tiny_model("llama", tie_word_embeddings=False, std=0.05, **sizes)
    engine = Engine(build(save(model, tmp_path / "model"), tmp_path / "engine", dtype="float32"))
    tokens = random_tokens(150)
    expected = logits_of(model, tokens)
    with opened(LOADERS["cuda"], engine) as executor:  # This builds the plans.
        assert executor.limits.max_context == 16384 and not executor.limits.host_embedding
    with small_card(GIB), opened(LOADERS["cuda"], engine) as executor:
        limits = executor.limits
        for _, step in replay(executor, tokens):
            for position, logits in step:
                np.testing.assert_allclose(logits, expected[position], atol=2e-3)
    assert limits.max_batch == 32 and limits.host_embedding and "host memory" in caplog.text
    assert 4096 < limits.max_context < 16384

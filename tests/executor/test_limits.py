import pytest

from trtgen import TrtgenError
from trtgen.engine.manifest import MAX_BATCH
from trtgen.executor.cpu.executor import SIZES
from trtgen.executor.kv_cache_size import with_kv_cache
from trtgen.executor.limits import BUCKETS, Limits
from trtgen.kernels.layers import BlockBytes

TOKEN, GIB = 2**15, 2**30  # so a GiB holds 32,768 tokens


def sized(context, batch=256, memory=None, free=80 * GIB, chosen=False):
    """The context, and the tokens that the KV cache holds."""
    limits = with_kv_cache(Limits(context, batch, not chosen), memory, BlockBytes(64 * TOKEN), free)
    return limits.max_context, limits.num_blocks * 64


@pytest.mark.parametrize("chosen", [False, True])
@pytest.mark.parametrize(
    ("context", "settings", "tokens"),
    [
        (4096, {}, 65536),
        (131072, {}, 131072),
        (1024, {"batch": 4}, 4096),
        (100, {"batch": 3}, 3 * 128),
        (4096, {"free": GIB}, 16384),
        (4096, {"memory": 0.25}, 20 * 32768),
        (1024, {"memory": 0.9, "batch": 4}, 4096),
        (1024, {"memory": GIB + 5, "batch": 4}, 32768),
        (1024, {"memory": 2.0**30}, 32768),
    ],
)
def test_the_size_of_the_kv_cache(context, settings, tokens, chosen):
    assert sized(context, chosen=chosen, **settings) == (context, tokens)


@pytest.mark.parametrize("settings", [{"free": 2 * GIB}, {"memory": GIB}, {"memory": 1 / 80}])
def test_a_default_context_is_lowered_to_what_fits(settings):
    assert sized(131072, **settings) == (32768, 32768)


def test_a_chosen_context_may_take_nine_tenths():
    assert sized(9 * 32768, free=10 * GIB, chosen=True) == (9 * 32768, 9 * 32768)
    with pytest.raises(TrtgenError, match=r"294913 needs .* 9 GiB.* 10 GiB are free.* 294912 tok"):
        sized(9 * 32768 + 1, free=10 * GIB, chosen=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"memory": GIB, "chosen": True}, f"kv_cache_memory={GIB} holds 32768 tokens"),
        ({"memory": 81 * GIB}, "is 81 GiB, and only 80 GiB are free"),
        ({"memory": 1000}, "kv_cache_memory=1000 holds 0 tokens"),
        ({"free": 1000}, "at most 0.5 of that holds 0 tokens"),
        ({"free": -GIB}, "0 GiB are free"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_numbers(settings, message):
    with pytest.raises(TrtgenError, match=message):
        sized(131072, **settings)


MIB = 2**20
MODELS = {  # the bytes of their blocks, and their limits
    "gemma": (BlockBytes(5 * MIB, 26 * MIB), {"window": 1024}),
    "gpt-oss": (BlockBytes(2 * MIB, 2 * MIB), {"window": 128}),
    "mistral": (BlockBytes(0, 8 * MIB), {"window": 4096}),
    "qwen": (BlockBytes(2 * MIB, 50 * MIB), {"window": 2, "recurrent": True}),
}


def both_pools(model, memory=None, context=131072, batch=256, chosen=True):
    sizes, kind = MODELS[model]
    return with_kv_cache(Limits(context, batch, not chosen, **kind), memory, sizes, 80 * GIB)


@pytest.mark.parametrize(
    ("model", "settings", "blocks"),
    [
        ("gemma", {}, (2048, 1024)),
        ("gemma", {"batch": 1}, (2048, 32 + 2 * 18)),
        ("gpt-oss", {}, (2048, 32 + 64 * 4)),
        ("mistral", {}, (2**16, 1024)),
        ("qwen", {}, (2048, 80)),
        ("qwen", {"batch": 1}, (2048, 7)),
        ("qwen", {"context": 4096, "memory": 0.9}, (16384, 772)),
    ],
)
def test_the_sizes_of_both_pools(model, settings, blocks):
    limits = both_pools(model, **settings)
    assert (limits.num_blocks, limits.num_hybrid_blocks) == blocks


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("memory", [GIB, 3 * GIB, 20 * GIB])
def test_the_memory_covers_both_pools_and_a_context_fits(model, memory):
    limits, (sizes, _) = both_pools(model, memory, chosen=False), MODELS[model]
    used = limits.num_blocks * sizes.full + limits.num_hybrid_blocks * sizes.hybrid
    assert memory - sum(sizes) <= used <= memory
    assert (
        limits.num_blocks * 64 >= limits.max_context
        and limits.num_hybrid_blocks > limits.window_blocks
    )


def test_a_long_context_pays_only_for_the_window_of_its_sliding_layers():
    assert both_pools("mistral", GIB).max_context == 131072
    needed = 2048 * 5 + 21 * 26
    assert both_pools("gemma", needed * MIB).num_hybrid_blocks == 21
    with pytest.raises(TrtgenError, match=r"needs a KV cache of 10\.5 GiB.* holds 131008 tokens"):
        both_pools("gemma", needed * MIB - 1)


@pytest.mark.parametrize("sizes", [BUCKETS, SIZES])
def test_every_batch_has_a_bucket_and_no_bucket_is_out_of_reach(sizes):
    for batch in range(1, MAX_BATCH + 1):
        for context in (2, 3, 100, 131072):
            limits = Limits(context, batch, sizes=sizes)
            assert batch <= limits.max_rows <= limits.max_tokens
            assert limits.max_rows >= min(64, batch * context)
            assert set(limits.row_buckets) <= set(limits.buckets)
            assert limits.buckets[-2] < batch * context


def test_a_default_context_leaves_states_for_a_batch():
    model = next(name for name, (_, fields) in MODELS.items() if "recurrent" in fields)
    assert both_pools(model, 4 * GIB, chosen=False).num_hybrid_blocks > 24

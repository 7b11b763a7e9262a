import math

import numpy as np
import pytest

from trtgen import TrtgenError
from trtgen.engine.manifest import MAX_BATCH
from trtgen.executor.cpu.executor import SIZES
from trtgen.executor.limits import BUCKETS, Limits, check_memory_setting, with_kv_cache

TOKEN, GIB = 2**15, 2**30  # so a GiB holds 32,768 tokens


def sized(context, batch=256, memory=None, free=80 * GIB, chosen=False):
    """The context, and the tokens that the KV cache holds."""
    limits = with_kv_cache(Limits(context, batch, not chosen), memory, 64 * TOKEN, free)
    return limits.max_context, limits.blocks * 64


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


def test_the_memory_is_bytes_or_a_share():
    for memory in (None, 0.5, np.float32(0.25), 2, 4e9, np.int64(2**40)):
        check_memory_setting(memory)
    for memory in (0, -1, 1, 1.0, 1.5, True, math.nan, math.inf, 10**400, "1GB", [1]):
        with pytest.raises(ValueError, match="kv_cache_memory must be"):
            check_memory_setting(memory)


@pytest.mark.parametrize("sizes", [BUCKETS, SIZES])
def test_every_batch_has_a_bucket_and_no_bucket_is_out_of_reach(sizes):
    for batch in range(1, MAX_BATCH + 1):
        for context in (2, 3, 100, 131072):
            limits = Limits(context, batch, sizes=sizes)
            assert batch <= limits.max_rows <= limits.max_tokens
            assert limits.max_rows >= min(64, batch * context)
            assert set(limits.row_buckets) <= set(limits.buckets)
            assert limits.buckets[-2] < batch * context

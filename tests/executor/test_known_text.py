from dataclasses import replace
from itertools import product

import pytest

from tests.core.simulation import RECURRENT, text
from tests.core.strict_executor import StrictExecutor, cache_entries, logits_after
from trtgen.executor.checks import replay
from trtgen.executor.known_text import known_text
from trtgen.executor.kv_cache_size import blocks_for_context
from trtgen.executor.limits import Limits, bucket_for
from trtgen.kernels.span import MAX_CHUNKS


@pytest.mark.parametrize(
    ("context", "batch"), [*product([2, 5, 40, 65, 192, 131072], [1, 3, 33, 256, 1024])]
)
def test_mixed_steps_reach_every_bucket_within_the_limits(context, batch):
    limits, tokens = Limits(context, batch), [0] * min(context, 192)
    for size in limits.buckets[1:]:
        (spans,) = known_text(tokens, limits).mixed(size)
        lengths = [len(span.tokens) for span in spans]
        most = MAX_CHUNKS * context + limits.max_rows - MAX_CHUNKS  # that any step can have
        assert bucket_for(sum(lengths), limits.buckets) == size or sum(lengths) == most
        assert sum(length > 1 for length in lengths) in range(1, MAX_CHUNKS + 1)
        assert 1 in lengths or size > context
        assert len(spans) <= sum(span.num_samples for span in spans) <= limits.max_rows
        assert all(span.start + len(span.tokens) <= len(tokens) for span in spans)


class ReplayingExecutor(StrictExecutor):
    """The steps of a known text come from no scheduler, and make no use of slots."""

    def submit(self, batch):
        spans = batch.spans
        assert sum(len(span.tokens) for span in spans) <= self.limits.max_tokens
        assert max(sum(span.num_samples for span in spans), len(spans)) <= self.limits.max_rows
        assert sum(len(span.tokens) > 1 for span in spans) <= MAX_CHUNKS
        self.batches.append(batch)
        self._unsampled = batch, spans, self._forward(batch, spans)
        self.sample({})


@pytest.mark.parametrize("kind", [{"window": 70}, RECURRENT], ids=["sliding", "recurrent"])
@pytest.mark.parametrize("more", [0, 70])
@pytest.mark.parametrize(
    ("context", "batch", "length"),
    [(5, 3, 5), (128, 1, 128), (256, 256, 192), (4096, 256, 192), (4096, 3, 900)],
)
def test_every_bucket_is_checked_with_few_hybrid_blocks(kind, more, context, batch, length):
    blocks, num_hybrid_blocks = blocks_for_context(
        limits := Limits(context, batch, **kind), context
    )
    limits = replace(limits, num_blocks=blocks, num_hybrid_blocks=num_hybrid_blocks + more)
    executor, tokens = ReplayingExecutor(limits, depth=1), text(length)
    history = cache_entries(tokens, None, False)
    steps = list(replay(executor, tokens))
    for name, replayed in steps + list(replay(executor, tokens, spared=8))[1:]:
        right = [(logits == logits_after(history[: at + 1])).all() for at, logits in replayed]
        assert right and all(right), name
        spans = executor.batches[-1].spans
        if name.startswith("decode"):
            num_rows = sum(span.num_samples for span in spans)
            assert name == f"decode-{bucket_for(num_rows, limits.row_buckets)}"
        elif name.startswith("mixed"):
            num_tokens = sum(len(span.tokens) for span in spans)
            assert name == f"mixed-{bucket_for(num_tokens, limits.buckets)}"

"""Joining the steps' rows of logits."""

import numpy as np
import pytest

from trtgen.parsing import logits_collector
from trtgen.parsing.logits_collector import LogitsCollector
from trtgen.request import Request, RequestOutput, RequestStats
from trtgen.sampling_params import SamplingParams


@pytest.mark.parametrize("num_threads", [1, 3, 16])
def test_rows_are_copied_before_their_memory_is_used_again(monkeypatch, num_threads):
    monkeypatch.setattr(logits_collector, "MIN_BYTES_PER_THREAD", 100)
    monkeypatch.setattr(logits_collector, "threads", lambda: num_threads)
    expected = np.random.default_rng(0).random((23, 100), np.float32)
    request = Request(prompt=[1] * 23, params=SamplingParams(max_new_tokens=0), returns_logits=True)
    collector = LogitsCollector(request, vocabulary=100)
    for start, end, ending in (0, 20, None), (20, 23, "length"):
        rows = expected[start:end].copy()
        collector.add(
            RequestOutput(request.id, start, (), 0, RequestStats(), ending, (), rows.data)
        )
        rows[:] = np.nan
    np.testing.assert_array_equal(collector.result(), expected)

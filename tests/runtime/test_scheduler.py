import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.checkpoints import assert_greedy, logits_of, random_tokens


@pytest.mark.parametrize("length", [1, 31, 32, 33, 128, 129, 250, 505, 512, 513, 590])
def test_cached_steps_equal_a_fresh_pass_across_boundaries(tiny, model, length):
    prompt = random_tokens(length)
    result = tiny.generate(prompt, max_new_tokens=12, logprobs=0)
    assert len(result.token_ids) == min(12, 600 - length)
    assert_greedy(model, prompt, result.token_ids)
    logits = logits_of(model, prompt + result.token_ids)[length - 1 : -1]
    best = logits.max(axis=1) - np.logaddexp.reduce(logits, axis=1)
    np.testing.assert_allclose(result.logprobs, best, atol=1e-3)


def test_a_list_runs_as_a_batch(tiny, model, monkeypatch):
    executor, rows = tiny._scheduler.executor, []
    decode = executor.decode
    monkeypatch.setattr(executor, "decode", lambda s, n: (rows.append(n), decode(s, n)))
    prompts = [random_tokens(length, length) for length in (3, 300, 40, 550, 1, 9)]
    for prompt, result in zip(prompts, tiny.generate(prompts, max_new_tokens=10), strict=True):
        assert_greedy(model, prompt, result.token_ids)
    assert rows == [3] * 18


def test_requests_that_come_and_go_do_not_affect_each_other(tiny):
    chance = random.Random(0)
    requests = [
        {
            "prompt": random_tokens(chance.choice([1, 20, 250, 530]), seed),
            "max_new_tokens": chance.randint(1, 25),
            "temperature": chance.choice([0, 1]),
            "top_p": chance.choice([1, 0.8]),
            "frequency_penalty": chance.choice([0, 1]),
            "stop_token_ids": range(10),
            "seed": seed,
        }
        for seed in range(40)
    ]

    def run(request):
        if request["seed"] % 7 == 0:
            return tiny.logits(request["prompt"]).argmax(axis=1).tolist()
        chunks = itertools.islice(tiny.stream(**request), 3 + request["seed"] % 20)
        return [chunk.token_id for chunk in chunks]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(run, requests)) == list(map(run, requests))


def test_an_abandoned_stream_frees_its_row(tiny):
    for _ in range(5):
        next(tiny.stream([5], max_new_tokens=500))
    tiny.generate([6], max_new_tokens=2)
    assert not tiny._scheduler._rows.running and not tiny._scheduler._requests


def test_streams_that_nobody_reads_hold_nobody_up(tiny):
    expected = tiny.generate([5], max_new_tokens=30).token_ids
    streams = [tiny.stream([5], max_new_tokens=30) for _ in range(tiny.max_batch + 2)]
    firsts = [next(stream) for stream in streams]
    assert tiny.generate([5], max_new_tokens=30).token_ids == expected
    for first, stream in zip(firsts, streams, strict=True):
        assert [chunk.token_id for chunk in (first, *stream)] == expected


def test_a_cache_full_of_nan_does_not_reach_the_next_request(tiny):
    prompts = [[5], [6, 7], [8]]
    expected = tiny.generate(prompts, max_new_tokens=5)
    executor = tiny._scheduler.executor
    if tiny.device == "cpu":
        executor._network.cache[:] = np.nan
    else:
        from trtgen.runtime.memory import cache_bytes

        with executor._gpu:
            size = cache_bytes(executor._network._engine)
            executor._gpu.fill(executor._network.cache, 0xFFFFFFFF, size // 4)
    assert tiny.generate(prompts, max_new_tokens=5) == expected


def test_ctrl_c_at_any_line_of_a_step_harms_no_other_request(tiny):
    options = {"max_new_tokens": 9, "temperature": 1, "frequency_penalty": 1, "seed": 3}
    expected = tiny.generate([5, 6], **options).token_ids

    def interrupt_at(line):
        lines = itertools.count()

        def trace(frame, event, _):
            name = frame.f_code.co_filename
            if not name.endswith(("scheduler.py", "rows.py", "engine.py", "executor.py")):
                return None
            if event == "line" and tiny._scheduler._interrupted and next(lines) == line:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            tiny.generate([[7], [8, 9]], max_new_tokens=2)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    for line in itertools.count():
        bystander = tiny.stream([5, 6], **options)
        first = next(bystander)
        interrupted = interrupt_at(line)
        assert [chunk.token_id for chunk in (first, *bystander)] == expected, line
        if not interrupted:
            break
    assert line > 100

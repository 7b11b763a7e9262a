"""The NumPy sampler against transformers and theory, and the GPU's sampler against NumPy's."""

import numpy as np
import pytest
import torch
import transformers

from tests.checkpoints import save, tiny_model
from trtgen import build
from trtgen.engine.folder import Engine
from trtgen.graph.shapes import Buckets
from trtgen.runtime import sampling
from trtgen.executor.devices import open_executor
from trtgen.sampling_params import SamplingParams

MIXES = [
    {},
    {"temperature": 1},
    {"temperature": 0.7, "top_k": 40},
    {"temperature": 1, "top_p": 0.9},
    {"temperature": 1.5, "min_p": 0.05},
    {"temperature": 2, "top_k": 5000, "top_p": 0.5, "min_p": 0.001, "logprobs": 20},
    {"temperature": 100, "top_k": 3, "logprobs": 0},
    {"temperature": 1e-30, "top_p": 0.5},
    {"temperature": 1, "top_p": 0},
    {"temperature": 1, "min_p": 1},
    {"repetition_penalty": 1.5, "logit_bias": {7: 6, 8: -np.inf}},
    {"temperature": 1, "presence_penalty": -3, "frequency_penalty": 0.5, "logit_bias": {9: 9}},
    {"logit_bias": {7: 99, 8: 50}, "banned": {7: 5, 8: 1}},
    {"temperature": 1, "top_k": 9, "logit_bias": {7: np.inf}, "banned": {7: 10}},
]


def sampler(vocabulary, prompt=(), new=(), **options):
    record = np.zeros(1, sampling.sampler_dtype(vocabulary, Buckets(1, 2)))[0]
    sampling.start(record, SamplingParams(**{"seed": 0} | options), prompt, new)
    return record


def draws(logits, count, **options):
    record = sampler(len(logits), **options)
    return np.array([sampling.sample(record, logits, at, 0).token for at in range(count)])


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        ({"top_k": 5}, [("TopK", 5)]),
        ({"top_p": 0.7}, [("TopP", 0.7)]),
        ({"min_p": 0.2}, [("MinP", 0.2)]),
        ({"top_k": 8, "top_p": 0.8, "min_p": 0.1}, [("TopK", 8), ("TopP", 0.8), ("MinP", 0.1)]),
    ],
)
def test_draws_follow_the_distribution_of_transformers(options, warpers):
    logits = np.random.default_rng(0).normal(size=30).astype(np.float32)
    scores = torch.tensor(logits[None]) / 0.8
    for name, value in warpers:
        scores = getattr(transformers, f"{name}LogitsWarper")(value)(None, scores)
    expected = 4000 * scores.softmax(-1)[0].numpy()
    counts = np.bincount(draws(logits, 4000, temperature=0.8, **options), minlength=30)
    assert not counts[expected == 0].any()
    assert (abs(counts - expected) <= 4 * np.sqrt(expected)).all()


def test_the_long_tail_is_drawn(gpt2):
    logits = gpt2.logits("The")[0]
    tail = np.argsort(-logits)[3840:]
    mass = np.exp(np.logaddexp.reduce(logits[tail]) - np.logaddexp.reduce(logits))
    assert mass > 0.1
    assert np.isin(draws(logits, 1000, temperature=1), tail).mean() == pytest.approx(mass, abs=0.04)


def test_penalties():
    def best(logits, **options):
        record = sampler(3, prompt=[0], new=[1, 1], **options)
        return sampling.sample(record, np.array(logits, np.float32), 0, 0).token

    assert best([4, 4, 2.1], repetition_penalty=2) == 2
    assert best([4, 4, 1.9], repetition_penalty=2) == 0
    assert best([-1, -1, -1.9], repetition_penalty=2) == 2
    assert best([3.1, 4, 3], presence_penalty=1) == 0  # the prompt does not count
    assert best([2.9, 4, 0], presence_penalty=1) == 1
    assert best([2.1, 4, 0], frequency_penalty=1) == 0
    assert best([1.9, 4, 0], frequency_penalty=1) == 1
    assert best([9, 1, 0], logit_bias={0: -np.inf, 2: 1.5}) == 2


@pytest.mark.gpu
@pytest.mark.parametrize(("vocabulary", "rows"), [(50257, 1), (128256, 12), (5003, 150)])
def test_the_kernel_draws_what_numpy_draws(vocabulary, rows, tmp_path):
    model = save(tiny_model("llama", vocab_size=vocabulary), tmp_path / "model")
    engine = Engine(build(model, max_context=64, max_batch=rows))
    executor, shape = open_executor(engine, 0), engine.buckets.decodes[-1]

    def check(samplers, position):
        drawn, logits = executor.collect(), executor.read("logits", (len(samplers), vocabulary))
        for record, (draw,), row in zip(samplers, drawn, logits, strict=True):
            expected = sampling.sample(record, row, position, 0)
            assert draw.token == expected.token
            assert draw.logprob == pytest.approx(expected.logprob, abs=1e-4)
            assert draw.top_logprobs == pytest.approx(expected.top_logprobs, abs=1e-4)

    for first in range(0, len(MIXES), rows):
        samplers = []
        for row in range(rows):
            options = MIXES[(first + row) % len(MIXES)] | {"seed": 2**63 + row}
            samplers.append(sampler(vocabulary, [row, 7], **options))
            executor.begin(2)
            executor.configure(SamplingParams(**options), [row, 7], [])
            executor.prefill(engine.buckets.prefills[0], [row, 7], 0)
            check(samplers[-1:], 2)
            if row < rows - 1:
                executor.move(rows - 1, row, 2)
        for position in range(3, 30):
            executor.decode(shape, rows)
            check(samplers, position)
    executor.close()

"""The NumPy sampler against transformers and theory, and the GPU's sampler against NumPy's."""

from array import array
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from tests.checkpoints import save, tiny_model
from tests.loaders import LOADERS, opened
from trtgen import build
from trtgen.config import LoadConfig
from trtgen.engine.folder import Engine
from trtgen.kernels.sampling.reference import PenaltyState, sample
from trtgen.kernels.sampling.sampler import REJECTED, Sampler, mask_words
from trtgen.kernels.span import MAX_CHUNKS, Span
from trtgen.sampling_params import SamplingParams
from trtgen.step.batch import Batch

NUM_DRAFTS = 3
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
    {"logit_bias": {7: 30, 8: 25, 9: 20}, "frequency_penalty": 2, "banned": {7: 3}},
]


def sampled(params, logits, prompt, output, drafts=(), mask=None):
    """The next sample, from nothing but the sequence's history."""
    penalties = PenaltyState(len(logits), Sampler.of(params).penalties(prompt, output))
    return sample(params, logits, len(prompt) + len(output) + len(drafts), penalties, drafts, mask)


def mask_of(tokens, vocabulary):
    allowed = np.isin(np.arange(32 * mask_words(vocabulary)), tokens)
    return np.packbits(allowed, bitorder="little").tobytes()


def draws(logits, count, **options):
    params = SamplingParams(seed=0, **options)
    return np.array([sample(params, logits, at).token for at in range(count)])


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


@pytest.mark.parametrize(("output", "drafts"), [([1, 1], []), ([1], [1]), ([], [1, 1])])
def test_penalties_and_bans_count_drafts_as_generated(output, drafts):
    def best(logits, **options):
        params = SamplingParams(**options)
        return sampled(params, np.array(logits, np.float32), [0], output, drafts).token

    assert best([4, 4, 2.1], repetition_penalty=2) == 2
    assert best([4, 4, 1.9], repetition_penalty=2) == 0
    assert best([-1, -1, -1.9], repetition_penalty=2) == 2
    assert best([3.1, 4, 3], presence_penalty=1) == 0  # the prompt does not count
    assert best([2.9, 4, 0], presence_penalty=1) == 1
    assert best([2.1, 4, 0], frequency_penalty=1) == 0
    assert best([1.9, 4, 0], frequency_penalty=1) == 1
    assert best([9, 1, 0], logit_bias={0: -np.inf, 2: 1.5}) == 2
    assert best([1, 0, 9], banned={2: 3}) == 0
    assert best([1, 0, 9], banned={2: 2}) == 2


def test_of_equal_logits_the_lowest_id_comes_first():
    best = sample(SamplingParams(logprobs=3), np.array([0, 1, 2, 1, 2, 1], np.float32), 1)
    assert (best.token, list(best.top_logprobs)) == (2, [2, 4, 1])


def test_a_mask_is_the_same_as_leaving_the_other_tokens_out():
    logits, allowed = np.random.default_rng(0).normal(size=70).astype(np.float32), [7, 8, 33, 69]
    only = np.where(np.isin(np.arange(70), allowed), logits, np.float32(-1e4))
    mask = mask_of(allowed, 70)
    for mix in MIXES[:6]:
        for at in range(1, 30):
            params = SamplingParams(**mix)
            assert sample(params, logits, at, mask=mask).token == sample(params, only, at).token
    against = SamplingParams(temperature=1, banned={7: 9}, logit_bias={7: -np.inf, 8: np.inf})
    assert sampled(against, logits, [0], [], mask=mask_of([7], 70)).token == 7


@pytest.mark.parametrize(
    ("way", "vocabulary", "rows", "sizes"),
    [
        ("cpu", 211, 15, (1, 64)),
        pytest.param("cuda", 50257, 1, (1, 8, 64), marks=pytest.mark.gpu),
        pytest.param("cuda", 128256, 12, (1, 16, 64), marks=pytest.mark.gpu),
        pytest.param("cuda", 5003, 150, (1, 256), marks=pytest.mark.gpu),
    ],
)
def test_an_executor_samples_what_numpy_samples(way, vocabulary, rows, sizes, tmp_path):
    model = save(tiny_model("llama", vocab_size=vocabulary), tmp_path / "model")
    engine = Engine(build(model, max_context=64, max_batch=rows))
    loader = replace(LOADERS[way], config=LoadConfig(speculate=model, num_draft_tokens=NUM_DRAFTS))
    with opened(loader, engine, sizes, draft=engine) as executor:
        for first in range(0, len(MIXES), rows):
            mixes = (MIXES[(first + slot) % len(MIXES)] for slot in range(rows))
            params = [SamplingParams(**mix, seed=2**63 + slot) for slot, mix in enumerate(mixes)]
            CheckedSequences(executor, params).run()
        check_targets(executor)


def check_targets(executor):
    """A scored chunk with as many rows as there is room for, and then one with a single row."""
    count, params = min(62, executor.limits.max_rows), SamplingParams(logprobs=2)
    tokens = np.random.default_rng(0).integers(executor.vocabulary, size=count + 2).tolist()
    for start, end in (0, count), (count, count + 1):
        span = Span(tokens[start:end], start, array("i", [0]), end - start, 0, Sampler.of(params))
        span.targets = tokens[start + 1 : end + 1]
        executor.submit(Batch([span], returns_logits=True))
        for target, ours, logits in zip(span.targets, *executor.collect(), strict=True):
            logprobs = torch.tensor(logits).log_softmax(0)
            # 16-bit logits often tie. Then the lowest id is first, and `topk` may give any.
            order = torch.tensor(logits).argsort(descending=True, stable=True)[:2].tolist()
            best = {token: logprobs[token].item() for token in order}
            assert (ours.token, list(ours.top_logprobs)) == (target, order)
            assert ours.logprob == pytest.approx(logprobs[target].item(), abs=1e-4)
            assert ours.top_logprobs == pytest.approx(best, abs=1e-4)


class CheckedSequences:
    """It runs a sequence in each slot, and compares every sample with NumPy's.

    The model drafts for itself. In the masked steps, two of three slots have masks, which allow
    from one token to most. The drafts know nothing of those, so many are then rejected.
    """

    def __init__(self, executor, params):
        self.executor = executor
        self.params = params
        self.outputs = [[] for _ in params]
        self.chance = np.random.default_rng(0)
        self.num_accepted = self.num_rejected = 0

    def run(self):
        slots = range(len(self.params))
        size = min(MAX_CHUNKS, self.executor.limits.max_rows // (1 + NUM_DRAFTS))
        groups = [slots[first : first + size] for first in slots[::size]]
        for group in groups:
            self.step(group)
        for count in range(1, 20):  # The bans of MIXES end among these steps.
            for group in groups if count in (1, 3, 8) else []:
                self.step(group, proposes=True)
                self.step(group, proposes=True, verifies=True, masked=count == 3)
            self.step(slots, masked=count in (4, 5, 11, 12))
        assert self.num_accepted and (self.num_rejected or len(self.params) == 1)

    def step(self, slots, masked=False, proposes=False, verifies=False):
        batch = Batch(returns_logits=True, masked=masked, verifies=verifies, updates_drafter=True)
        batch.num_drafts = NUM_DRAFTS if proposes else 0
        drafts = {slot: self.executor.drafts(slot) if verifies else [] for slot in slots}
        for slot in slots:
            batch.spans.append(span := self.span(slot, len(drafts[slot]), masked and slot % 3 < 2))
            span.proposes = proposes
            if not self.outputs[slot]:
                batch.penalties[slot] = span.sampler.penalties(span.tokens, [])
        self.executor.submit(batch)
        row_is_masked = [span.masked for span in batch.spans for _ in range(span.num_samples)]
        masks = [self.random_mask() if is_masked else None for is_masked in row_is_masked]
        if masked:
            self.executor.sample({row: mask for row, mask in enumerate(masks) if mask})
        rows = zip(*self.executor.collect(), masks, strict=True)
        for slot in slots:
            self.check(slot, drafts[slot], [next(rows) for _ in range(1 + len(drafts[slot]))])

    def span(self, slot, num_drafts, masked):
        params, output = self.params[slot], self.outputs[slot]
        if masked:  # A masked span needs a sampler with penalties.
            params = replace(params, logit_bias={0: 0, **params.logit_bias})
        return Span(
            tokens=[~slot] * (1 + num_drafts) if output else [slot, 7],
            start=len(output) + 5 if output else 0,  # In a slot, this is only an upper bound.
            block_table=array("i", [slot]),
            num_samples=1 + num_drafts,
            slot=slot,
            sampler=Sampler.of(params),
            masked=masked,
        )

    def check(self, slot, drafts, rows):
        params, output = self.params[slot], self.outputs[slot]
        accepted = True
        for draft, (ours, logits, mask) in zip([*drafts, None], rows, strict=True):
            if not accepted:
                assert ours.token == REJECTED
                self.num_rejected += 1
                continue
            expected = sampled(params, logits, [slot, 7], output, mask=mask)
            assert ours.token == expected.token, (params, output, drafts)
            assert ours.logprob == pytest.approx(expected.logprob, abs=1e-4)
            assert ours.top_logprobs == pytest.approx(expected.top_logprobs, abs=1e-4)
            output.append(ours.token)
            accepted = ours.token == draft
            self.num_accepted += accepted

    def random_mask(self):
        vocabulary = self.executor.vocabulary
        allowed = self.chance.integers(vocabulary, size=self.chance.choice([0, 3, vocabulary]))
        return mask_of([*allowed, self.chance.choice([7, 8, vocabulary - 1])], vocabulary)

"""The real loop and CPU executor, around a model that takes microseconds and forgives nothing."""

import math
import random
import zlib
from collections import Counter

import numpy as np

from trtgen.core.loop import Loop
from trtgen.core.sequence import Sequence
from trtgen.executor.cpu.executor import CpuExecutor
from trtgen.executor.limits import Limits, bucket_for
from trtgen.kernels.attention.tiles import MAX_CHUNKS
from trtgen.kernels.layers import BlockBytes
from trtgen.kernels.sampling.reference import Penalties, sample
from trtgen.kernels.sampling.sampler import DEAD_END
from trtgen.kernels.span import BLOCK_SIZE, blocks_for
from trtgen.sampling_params import SamplingParams
from trtgen.speculative.draft import DraftProposer
from trtgen.speculative.ngram import NgramProposer

VOCABULARY = 5  # so that texts repeat, and some drafts are right
LOGITS = np.random.default_rng(0).normal(size=(4099, VOCABULARY)).astype(np.float32)
STEP = 1e-4  # seconds, and as much again for each 128 tokens


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def entries(tokens, salt, long):
    """What the KV cache holds. Another salt's entries, or other angles', give other logits."""
    return np.array(tokens, np.int64) + (zlib.crc32(repr((salt, long)).encode()) << 8)


def logits_after(history, mistakes=False):
    row = zlib.crc32(history.tobytes()) % len(LOGITS)
    return -LOGITS[row] if mistakes and row % 4 == 0 else LOGITS[row]


class HashModel:
    """Its logits are a hash of the whole history, as it reads that through the block table."""

    vocabulary, block_bytes = VOCABULARY, BlockBytes(8 * BLOCK_SIZE)

    def __init__(self, limits, mistakes):
        self.limits, self._mistakes = limits, mistakes

    def allocate(self, limits):
        self.kv_cache = np.full((limits.blocks, BLOCK_SIZE), -1)

    def forward(self, spans):
        """As on a GPU, no span sees what a single token of the same batch writes."""
        logits = []
        for span in spans:
            if len(span.tokens) > 1:
                self._write(span)
        for span in spans:
            known = self.kv_cache[span.block_table].ravel()[: span.start]
            history = np.concatenate([known, self._entries(span)])
            ends = range(len(history) - span.samples + 1, len(history) + 1)
            logits += [logits_after(history[:end], self._mistakes) for end in ends]
        for span in spans:
            self._write(span)
        return np.array(logits, np.float32).reshape(-1, VOCABULARY)

    def _entries(self, span):
        return entries(span.tokens, span.sampler.params.cache_salt, span.long)

    def _write(self, span):
        blocks, places = np.divmod(span.start + np.arange(len(span.tokens)), BLOCK_SIZE)
        self.kv_cache[np.take(span.block_table, blocks), places] = self._entries(span)


def mask_after(output):
    """A hash too. Now and then it allows nothing."""
    number = zlib.crc32(bytes(output))
    return (number % 31 + 1).to_bytes(4, "little") if number % 150 != 1 else DEAD_END


class HashGuide:
    """It lets some drafts through that its masks forbid, as a grammar's does."""

    matcher = None

    def forget(self):
        self.output = []

    def follow(self, tokens, prompt_length):
        self.output += tokens[prompt_length + len(self.output) :]

    def possible(self, drafts):
        return drafts[: len(self.output) % 5]

    def masks(self, drafts):
        return [mask_after([*self.output, *drafts[:n]]) for n in range(len(drafts) + 1)]


class StrictExecutor(CpuExecutor):
    """It refuses what a GPU could not run, keeps its batches, and has a clock without noise."""

    def __init__(self, limits, depth, step=STEP, mistakes=False):
        super().__init__(HashModel(limits, mistakes))
        self.depth, self.step, self.batches, self.ended = depth, step, [], False
        self.start(limits)

    def submit(self, batch):
        assert len(self._outputs) < self.depth and not self._unsampled
        assert_within(self.limits, batch, self.spare_rows())
        self.batches.append(batch)
        super().submit(batch)

    def sample(self, masks):
        assert not (masks and self._outputs)
        super().sample(masks)

    def ready(self):
        """As on a GPU that the host keeps up with, a step ends only when it is waited for."""
        assert self._outputs
        return self.ended

    def wait(self):
        self.ended = True

    def collect(self):
        self.ended = False
        return super().collect()

    def seconds(self, tokens, pairs=0):
        return self.step * (1 + bucket_for(tokens, self.limits.buckets) / 128 + pairs / 2**17)

    def spare_rows(self):
        """Two steps in flight may have them."""
        in_flight = self.batches[len(self.batches) - len(self._outputs) :]
        wide = sum(batch.wide for batch in in_flight)
        return self.limits.max_tokens - self.limits.max_rows if wide < 2 else 0

    def scoring_seconds(self, rows, logprobs):
        return self.step * math.ceil(rows / self.limits.max_rows) * (1 + logprobs) / 2


def assert_within(limits, batch, spare_rows=0):
    spans = batch.spans
    assert 0 < sum(len(span.tokens) for span in spans) <= limits.max_tokens
    scored = [bool(span.targets) for span in spans for _ in range(span.samples)]
    assert len(spans) <= limits.max_rows and len(scored) <= limits.max_rows + spare_rows
    assert all(scored[limits.max_rows :]) and (batch.wide or len(scored) <= limits.max_rows)
    assert not batch.wide or (spare_rows and not batch.masked and not batch.wants_logits)
    assert sum(len(span.tokens) > 1 for span in spans) <= MAX_CHUNKS
    assert len({span.slot for span in spans}) == len(spans)
    for span in spans:
        end, table = span.start + len(span.tokens), span.block_table
        assert span.start < end <= limits.max_context and span.samples <= len(span.tokens)
        assert blocks_for(end) <= len(table) <= blocks_for(limits.max_context)
        assert 0 <= span.slot < limits.max_batch and max(table) < limits.blocks
        assert not span.masked or (batch.masked and span.sampler.adjusts)
        assert min(span.tokens) >= 0 or span.tokens == [~span.slot]


def assert_blocks_are_accounted_for(scheduler, blocks):
    pool = scheduler.pool
    held = Counter(block for sequence in scheduler.running for block in sequence.block_table)
    assert pool.users == [held[block] for block in range(blocks)]
    assert sorted([*held, *pool._empty, *pool._idle]) == list(range(blocks))
    assert {block: key for key, block in pool._blocks.items()} == pool._hashes
    assert pool._idle.keys() == pool._hashes.keys() - held.keys()
    assert not any(sequence.block_table for sequence in scheduler.waiting.copy())
    for sequence in scheduler.running:
        unwritten = sequence.block_table[sequence.computed // BLOCK_SIZE :]
        assert all(held[block] == 1 and block not in pool._hashes for block in unwritten)


class Simulation:
    """`speculate` is "ngram", "draft", which is wrong a quarter of the time, or "twin"."""

    def __init__(self, depth=4, speculate=None, gap_budget=None, prefix_caching=True, **limits):
        defaults = {"max_context": 1024, "max_batch": 8, "blocks": 128}
        self.limits = Limits(**defaults | limits)
        self.executor, self.proposer = StrictExecutor(self.limits, depth), None
        if speculate == "ngram":
            self.proposer = NgramProposer()
        elif speculate:
            self.draft = StrictExecutor(self.limits, 16, STEP / 20, mistakes=speculate == "draft")
            self.proposer = DraftProposer(self.draft, VOCABULARY, longrope=True)
        self.loop = Loop(self.executor, self.proposer, gap_budget, prefix_caching)
        self.batches = self.executor.batches

    def submit(self, prompt, limit=1, streamed=False, repeatable=False, **options):
        limit = min(limit, self.limits.max_context - len(prompt))
        params = SamplingParams(logprobs=0, **options)
        guide = HashGuide() if params.masked else None
        sequence = Sequence(prompt, params, limit, streamed, repeatable, guide=guide)
        self.loop.submit(sequence)
        return sequence

    def submit_for_logits(self, prompt):
        logits = np.full((len(prompt), VOCABULARY), math.nan, np.float32)
        self.loop.submit(sequence := Sequence(prompt, SamplingParams(), 0, logits=logits))
        return sequence

    def step(self, count=1):
        for _ in range(count):
            self.loop.wait_for_a_step()
            assert_blocks_are_accounted_for(self.loop.scheduler, self.limits.blocks)

    def finish(self, *sequences):
        """Run them to the end, and check their tokens. One that starves fails."""
        for _ in range(20_000):
            if all(sequence.finished or sequence.cancelled for sequence in sequences):
                break
            self.step()
        for sequence in sequences:
            assert sequence.finished or sequence.cancelled
            self.assert_as_alone(sequence)
            self.loop.cancel(sequence)

    def run(self, prompt, limit=1, **options):
        self.finish(sequence := self.submit(prompt, limit, **options))
        return sequence

    def sizes(self):
        """The tokens of each span of each batch since the last call."""
        sizes = [[len(span.tokens) for span in batch.spans] for batch in self.batches]
        self.batches.clear()
        return sizes

    def assert_as_alone(self, sequence):
        """Against a fresh pass for each token, without a scheduler or a KV cache."""
        prompt, params, stable = sequence.prompt, sequence.params, self.limits.stable_length
        if sequence.logits is not None:
            history = entries(prompt, None, len(prompt) > stable)
            expected = [logits_after(history[: end + 1]) for end in range(sequence.scored)]
            assert sequence.logits[: sequence.scored].tolist() == [x.tolist() for x in expected]
            assert sequence.cancelled or sequence.scored == len(prompt)
            return
        assert sequence.cancelled or not sequence.unscored
        history = entries(prompt, None, len(prompt) > stable)
        for end, score in enumerate(sequence.scores, 1):
            logits = logits_after(history[:end]).astype(np.float64)
            assert score.token == prompt[end]
            assert abs(score.logprob - logits[prompt[end]] + np.logaddexp.reduce(logits)) < 1e-5
        tokens, ended = list(prompt), not sequence.limit
        penalties = Penalties(VOCABULARY, sequence.sampler.adjustments(prompt, []))
        for given, _ in sequence.samples:
            logits = logits_after(entries(tokens, params.cache_salt, len(tokens) > stable))
            mask = mask_after(tokens[len(prompt) :]) if params.masked else None
            if mask == DEAD_END:
                assert given is sequence.samples[-1][0] and (given.token, ended) == (mask, False)
                return
            expected = sample(params, logits, len(tokens), penalties, mask=mask)
            assert (given.token, given.logprob, ended) == (expected.token, expected.logprob, False)
            tokens.append(given.token)
            penalties.count(given.token)
            ended = len(tokens) == len(prompt) + sequence.limit
            ended |= given.token in params.stop_token_ids
        assert ended or sequence.cancelled

"""The real loop and CPU executor, around a model that takes microseconds and forgives nothing."""

import math
import random
import zlib
from collections import Counter
from dataclasses import replace
from itertools import accumulate

import numpy as np

from trtgen.core.loop import Loop
from trtgen.core.sequence import Sequence
from trtgen.executor.cpu.executor import CpuExecutor
from trtgen.executor.limits import Limits, bucket_for
from trtgen.kernels.layers import NO_WINDOW, BlockBytes
from trtgen.kernels.sampling.reference import PenaltyState, sample
from trtgen.kernels.sampling.sampler import DEAD_END
from trtgen.kernels.span import BLOCK_SIZE, MAX_CHUNKS, blocks_for
from trtgen.sampling_params import SamplingParams
from trtgen.speculative.draft import DraftProposer
from trtgen.speculative.ngram import NgramProposer

VOCABULARY = 5  # so that texts repeat, and some drafts are right
LOGITS = np.random.default_rng(0).normal(size=(4099, VOCABULARY)).astype(np.float32)
RECURRENT = {"recurrent": True, "window": 2}  # limits
STEP = 1e-4  # seconds, and as much again for each 128 tokens


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def entries(tokens, salt, long):
    """What the KV cache holds. Another salt's entries, or other angles', give other logits."""
    return np.array(tokens, np.int64) + (zlib.crc32(repr((salt, long)).encode()) << 8)


def logits_after(history, mistakes=False):
    row = zlib.crc32(history.tobytes()) % len(LOGITS)
    return -LOGITS[row] if mistakes and row % 4 == 0 else LOGITS[row]


def states_after(state, new):
    """The state of a recurrent layer after each of these entries."""
    return list(accumulate(new.tolist(), lambda h, x: (h * 31 + x) % 1000003, initial=state))[1:]


class HashModel:
    """Its logits are a hash of the whole history, as it reads that through the block table.

    What it reads through the recent table must be that history's window, or its state.
    """

    vocabulary, block_bytes = VOCABULARY, BlockBytes(8 * BLOCK_SIZE)

    def __init__(self, limits, mistakes):
        self.limits, self._mistakes = limits, mistakes

    def allocate(self, limits):
        self.kv_cache = np.full((limits.blocks, BLOCK_SIZE), -1)
        self.recent = np.full((limits.num_hybrid_blocks, BLOCK_SIZE), -1)

    def forward(self, spans):
        """As on a GPU, no span sees what a single token of the same batch writes."""
        logits, histories = [], []
        for span in spans:
            if len(span.tokens) > 1:
                self._write(span)
        for span in spans:
            known = self.kv_cache[span.block_table].ravel()[: span.start]
            histories.append(history := np.concatenate([known, self._entries(span)]))
            ends = range(len(history) - span.num_samples + 1, len(history) + 1)
            logits += [logits_after(history[:end], self._mistakes) for end in ends]
        for span in spans:
            self._write(span)
        if self.limits.num_hybrid_blocks:
            assert all(len(span.hybrid_blocks) == len(span.block_table) for span in spans)
            (self._advance if self.limits.recurrent else self._slide)(spans, histories)
        return np.array(logits, np.float32).reshape(-1, VOCABULARY)

    def _entries(self, span):
        return entries(span.tokens, span.sampler.params.cache_salt, span.long_rope)

    def _write(self, span):
        self.kv_cache[_places(span.block_table, span.start, span)] = self._entries(span)

    def _slide(self, spans, histories):
        """A key depends on all tokens before it, as a state does."""
        keys = [states_after(0, history) for history in histories]
        for span, own in zip(spans, keys, strict=True):
            self.recent[_places(span.hybrid_blocks, span.start, span)] = own[span.start :]
        for span, own in zip(spans, keys, strict=True):
            first = max(0, span.start - self.limits.window + 1)
            assert self.recent[_places(span.hybrid_blocks, first, span)].tolist() == own[first:]

    def _advance(self, spans, histories):
        before, writers, readers = self.recent[:, 0].copy(), {}, []
        for span, history in zip(spans, histories, strict=True):
            table, states = span.hybrid_blocks, states_after(0, history)
            if span.start:
                readers.append((span, block := table[(span.start - 1) // BLOCK_SIZE]))
                assert block >= 0 and before[block] == states[span.start - 1]
            assert table[blocks_for(len(states)) - 1] >= 0
            for index in range(span.start // BLOCK_SIZE, blocks_for(len(states))):
                if (block := table[index]) >= 0:
                    assert block not in writers
                    writers[block] = span
                    self.recent[block] = states[: (index + 1) * BLOCK_SIZE][-1]
        assert all(writers.get(block, span) is span for span, block in readers)


def _places(table, first, span):
    """Of the positions from `first` to the span's end."""
    indices, places = np.divmod(np.arange(first, span.start + len(span.tokens)), BLOCK_SIZE)
    blocks = np.take(table, indices)
    assert blocks.min() >= 0
    return blocks, places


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
        wide = sum(batch.scores_in_passes for batch in in_flight)
        return self.limits.max_tokens - self.limits.max_rows if wide < 2 else 0

    def scoring_seconds(self, rows, logprobs):
        return self.step * math.ceil(rows / self.limits.max_rows) * (1 + logprobs) / 2


def assert_within(limits, batch, spare_rows=0):
    spans = batch.spans
    assert 0 < sum(len(span.tokens) for span in spans) <= limits.max_tokens
    scored = [bool(span.targets) for span in spans for _ in range(span.num_samples)]
    assert len(spans) <= limits.max_rows and len(scored) <= limits.max_rows + spare_rows
    assert all(scored[limits.max_rows :]) and (
        batch.scores_in_passes or len(scored) <= limits.max_rows
    )
    assert not batch.scores_in_passes or (
        spare_rows and not batch.masked and not batch.returns_logits
    )
    assert sum(len(span.tokens) > 1 for span in spans) <= MAX_CHUNKS
    assert len({span.slot for span in spans}) == len(spans)
    for span in spans:
        end, table = span.start + len(span.tokens), span.block_table
        assert span.start < end <= limits.max_context and span.num_samples <= len(span.tokens)
        assert blocks_for(end) <= len(table) <= blocks_for(limits.max_context)
        assert 0 <= span.slot < limits.max_batch and max(table) < limits.blocks
        assert not span.masked or (batch.masked and span.sampler.has_penalties)
        assert min(span.tokens) >= 0 or span.tokens == [~span.slot]


def assert_blocks_are_accounted_for(scheduler):
    running, cache = scheduler.running, scheduler.cache
    assert not any(s.block_table or s.hybrid_table for s in scheduler.waiting.copy())
    _assert_held(cache.pool, {s: s.block_table for s in running})
    if hasattr(cache, "recent"):
        _assert_held(cache.recent, {s: s.hybrid_table for s in running})


def _assert_held(pool, tables):
    held = Counter(block for table in tables.values() for block in table if block >= 0)
    blocks = range(len(pool.users))
    assert pool.users == [held[block] for block in blocks]
    assert sorted([*held, *pool._empty, *pool._idle]) == list(blocks)
    assert {block: key for key, block in pool.cached.items()} == pool._hashes
    assert pool._idle.keys() == pool._hashes.keys() - held.keys()
    for sequence, table in tables.items():
        for block in set(table[sequence.computed // BLOCK_SIZE :]) - {-1}:  # still to be written
            assert held[block] == table.count(block) and block not in pool._hashes


class Simulation:
    """`speculate` is "ngram", "draft", which is wrong a quarter of the time, or "twin"."""

    def __init__(self, depth=4, speculate=None, gap_budget=None, prefix_caching=True, **limits):
        defaults = {"max_context": 1024, "max_batch": 8, "blocks": 128}
        self.limits = Limits(**defaults | limits)
        self.executor, self.proposer = StrictExecutor(self.limits, depth), None
        if speculate == "ngram":
            self.proposer = NgramProposer()
        elif speculate:
            own = replace(self.limits, num_hybrid_blocks=0, window=NO_WINDOW)
            self.draft = StrictExecutor(own, 16, STEP / 20, mistakes=speculate == "draft")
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
            assert_blocks_are_accounted_for(self.loop.scheduler)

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
        prompt, params, stable = sequence.prompt, sequence.params, self.limits.longrope_threshold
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
        penalties = PenaltyState(VOCABULARY, sequence.sampler.penalties(prompt, []))
        for given in sequence.samples:
            logits = logits_after(entries(tokens, params.cache_salt, len(tokens) > stable))
            mask = mask_after(tokens[len(prompt) :]) if params.masked else None
            if mask == DEAD_END:
                assert given is sequence.samples[-1] and (given.token, ended) == (mask, False)
                return
            expected = sample(params, logits, len(tokens), penalties, mask=mask)
            assert (given.token, given.logprob, ended) == (expected.token, expected.logprob, False)
            tokens.append(given.token)
            penalties.count(given.token)
            ended = len(tokens) == len(prompt) + sequence.limit
            ended |= given.token in params.stop_token_ids
        assert ended or sequence.cancelled

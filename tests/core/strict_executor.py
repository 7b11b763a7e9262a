"""An executor whose model takes microseconds, and which forgives the scheduler nothing.

Its logits are a hash of the whole history, read through the block table, so any wrong block changes
the text. It also asserts every rule of `Span`, `Batch` and `Executor`.
"""

import math
import random
import zlib
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from msgspec.structs import replace

from trtgen.executor.limits import bucket_for
from trtgen.executor.protocol import DrafterInfo
from trtgen.kernels.sampling.reference import PenaltyState, sample
from trtgen.kernels.sampling.sampler import REJECTED, Sample
from trtgen.kernels.span import BLOCK_SIZE, MAX_CHUNKS, blocks_for
from trtgen.step.batch import StepOutput

VOCABULARY = 5
LOGITS = np.random.default_rng(0).normal(size=(4099, VOCABULARY)).astype(np.float32)
STEP = 1e-4  # Seconds. Each 128 tokens add as much again.
HOLE = -1  # An entry that the drafter's cache lacks.

HEAD = DrafterInfo(choices=(1, 3, 7), hash_lookahead=1)
LOOKUP = DrafterInfo(choices=(3, 7), looks_up=True)


def cache_entries(tokens, salt, long_rope):
    """Return what the KV cache holds for tokens. Another salt or RoPE table gives other entries."""
    return np.array(tokens, np.int64) + (zlib.crc32(repr((salt, long_rope)).encode()) << 8)


def logits_after(history):
    return LOGITS[zlib.crc32(history.tobytes()) % len(LOGITS)]


def states_after(history):
    """Return the state of a recurrent layer after each entry."""
    return list(accumulate(history.tolist(), lambda h, x: (h * 31 + x) % 1000003, initial=0))[1:]


def places(table, start, end):
    indices, offsets = np.divmod(np.arange(start, end), BLOCK_SIZE)
    blocks = np.take(table, indices)
    assert (blocks >= 0).all()
    return blocks, offsets


def end_of(span):
    return span.start + len(span.tokens)


@dataclass
class Slot:
    token: int
    length: int  # The position of `token`.
    drafts: list = field(default_factory=list)
    found: bool = True  # False after a lookup that found nothing.


class StrictExecutor:
    """`acceptance` is the chance that a draft is the greedy token, and `hit_rate` a lookup's."""

    device = "cpu"
    vocabulary = VOCABULARY

    def __init__(self, limits, depth, drafter=None, step=STEP):
        self.limits = limits
        self.depth = depth
        self.drafter = drafter
        self.adapters = None
        self.step = step
        self.acceptance = 0.75
        self.hit_rate = 0.7
        self.batches = []
        self.outputs = deque()
        self._chance = random.Random(0)
        self._kv_cache = np.full((limits.num_blocks, BLOCK_SIZE), -1)
        self._draft_cache = np.full((limits.num_blocks, BLOCK_SIZE), HOLE)
        self._hybrid_cache = np.full((limits.num_hybrid_blocks, BLOCK_SIZE), -1)
        self._slots = {}
        self._penalties = {}
        self._unsampled = None
        self._ended = False

    def submit(self, batch):
        assert len(self.outputs) < self.depth and not self._unsampled
        assert_within(self.limits, batch, self.extra_scoring_rows(), self.drafter)
        assert not (self.outputs and self.batches[-1].borrows_logits)
        self.batches.append(batch)
        for slot, penalties in batch.penalties.items():
            self._penalties[slot] = PenaltyState(VOCABULARY, penalties)
        spans = [self._from_slot(span) for span in batch.spans]
        self._unsampled = batch, spans, self._forward(batch, spans)
        if not batch.masked:
            self.sample({})

    def sample(self, masks):
        assert not (masks and self.outputs)
        batch, spans, histories = self._unsampled
        self._unsampled = None
        samples, logits, kept = [], [], []
        for span, history in zip(spans, histories, strict=True):
            ends = range(len(history) - span.num_samples + 1, len(history) + 1)
            rows = [logits_after(history[:end]) for end in ends]
            own_masks = [masks.get(len(samples) + row) for row in range(len(rows))]
            own = self._sample(span, rows, own_masks, batch.verifies)
            samples += own
            logits += rows
            num_rejected = sum(sample.token == REJECTED for sample in own)
            kept.append(history[: len(history) - num_rejected])
            self._draft(batch, span, kept[-1], own)
        if self.limits.recurrent:
            self._advance_states(batch, spans, kept)
        self.outputs.append(StepOutput(samples, np.array(logits) if batch.returns_logits else None))

    def ready(self):
        """As on a GPU that the host keeps up with, a step ends only when it is waited for."""
        assert self.outputs
        return self._ended

    def wait(self):
        self._ended = True

    def collect(self):
        self._ended = False
        return self.outputs.popleft()

    def drafts(self, slot):
        held = self._slots.get(slot)
        return held.drafts if held and held.found else []

    def seconds(self, tokens, pairs=0):
        return self.step * (1 + bucket_for(tokens, self.limits.buckets) / 128 + pairs / 2**17)

    def speculative_seconds(self, num_sequences, num_drafts):
        drafting = 0 if self.drafter.looks_up else 0.08 * (1 + num_drafts)
        return self.seconds(num_sequences * (1 + num_drafts)) + drafting * self.step

    def extra_scoring_rows(self):
        """Two steps in flight may have spare rows."""
        in_flight = self.batches[len(self.batches) - len(self.outputs) :]
        num_scoring = sum(batch.scores_in_passes for batch in in_flight)
        return self.limits.max_tokens - self.limits.max_rows if num_scoring < 2 else 0

    def scoring_seconds(self, rows, logprobs):
        return self.step * math.ceil(rows / self.limits.max_rows) * (1 + logprobs) / 2

    def reset(self):
        self.outputs.clear()
        self._slots.clear()
        self._unsampled = None

    def close(self):
        pass

    def _from_slot(self, span):
        if not span.in_slot:
            return span
        slot = self._slots[span.slot]
        assert slot.length <= span.start and len(span.tokens) <= 1 + len(slot.drafts)
        assert self.drafter or slot.length == span.start
        tokens = [slot.token, *slot.drafts][: len(span.tokens)]
        return replace(span, tokens=tokens, start=slot.length)

    def _forward(self, batch, spans):
        """Return each span's history. As on a GPU, a span sees only what earlier chunks write."""
        for span in spans:
            if len(span.tokens) > 1 and not batch.verifies:
                self._write(span)
        histories = []
        for span in spans:
            known = self._kv_cache[span.block_table].ravel()[: span.start]
            histories.append(np.concatenate([known, self._entries(span)]))
        for span in spans:
            self._write(span)
        if self.limits.num_hybrid_blocks:
            assert all(len(span.hybrid_table) == len(span.block_table) for span in spans)
            if not self.limits.recurrent:
                self._check_windows(spans, histories)
        return histories

    def _entries(self, span):
        return cache_entries(span.tokens, span.sampler.params.cache_salt, span.long_rope)

    def _write(self, span):
        self._kv_cache[places(span.block_table, span.start, end_of(span))] = self._entries(span)

    def _check_windows(self, spans, histories):
        """A sliding layer's key depends on all tokens before it, as a recurrent state does."""
        keys = list(map(states_after, histories))
        for span, own in zip(spans, keys, strict=True):
            self._hybrid_cache[places(span.hybrid_table, span.start, len(own))] = own[span.start :]
        for span, own in zip(spans, keys, strict=True):
            first = max(0, span.start - self.limits.window + 1)
            window = self._hybrid_cache[places(span.hybrid_table, first, len(own))]
            assert window.tolist() == own[first:]

    def _advance_states(self, batch, spans, histories):
        before = self._hybrid_cache[:, 0].copy()
        writers, readers = {}, []
        for span, history in zip(spans, histories, strict=True):
            table, states = span.hybrid_table, states_after(history)
            if span.start:
                block = table[(span.start - 1) // BLOCK_SIZE]
                assert block >= 0 and before[block] == states[span.start - 1]
                readers.append((span, block))
            if batch.verifies:  # Rejected drafts are undone within one state.
                assert {*table[(span.start - 1) // BLOCK_SIZE : blocks_for(end_of(span))]} == {
                    block
                }
            assert table[blocks_for(len(states)) - 1] >= 0
            for index in range(span.start // BLOCK_SIZE, blocks_for(len(states))):
                if (block := table[index]) >= 0:
                    assert block not in writers or (batch.verifies and writers[block] is span)
                    writers[block] = span
                    self._hybrid_cache[block] = states[: (index + 1) * BLOCK_SIZE][-1]
        assert all(writers.get(block, span) is span for span, block in readers)

    def _sample(self, span, rows, masks, verifies):
        first = end_of(span) - len(rows) + 1
        params = span.sampler.params
        if len(rows) != 1 and not verifies:
            targets = span.targets or [None] * len(rows)
            return [
                sample(params, row, first + index, target=target)
                for index, (row, target) in enumerate(zip(rows, targets, strict=True))
            ]
        penalties = self._penalties[span.slot] if span.sampler.has_penalties else None
        target = span.targets[0] if span.targets else None
        samples = []
        for index, row in enumerate(rows):
            if index and not (
                self._slots[span.slot].found and samples[-1].token == span.tokens[index]
            ):
                break
            samples.append(sample(params, row, first + index, penalties, (), masks[index], target))
            if penalties:
                penalties.count(max(samples[-1].token, 0))
        self._slots[span.slot] = Slot(max(samples[-1].token, 0), first + len(samples) - 1)
        return samples + [Sample(REJECTED, 0.0)] * (len(rows) - len(samples))

    def _draft(self, batch, span, history, samples):
        """Update the drafter's cache, whose entry for a position is the next token, and propose."""
        if not self.drafter:
            return
        end = len(history)
        sampled = [sample.token for sample in samples if sample.token != REJECTED]
        last = span.next_token if span.next_token >= 0 else max(sampled[-1], 0)
        following = np.append(history[1:] % 256, last)
        own = places(span.block_table, span.start, end)
        self._draft_cache[own] = following[span.start :] if batch.updates_drafter else HOLE
        if not span.proposes:
            return
        if self.drafter.hash_lookahead:
            held = self._draft_cache[places(span.block_table, 0, end)]
            assert ((held == following) | (held == HOLE)).all()
        self._draft_cache[places(span.block_table, end, end + 1 + batch.num_drafts)] = 99

        slot = self._slots[span.slot]
        slot.found = not self.drafter.looks_up or self._chance.random() < self.hit_rate
        params, token = span.sampler.params, slot.token
        bias = [params.logit_bias.get(each, 0) for each in range(VOCABULARY)]
        for _ in range(batch.num_drafts):
            history = np.append(history, cache_entries([token], params.cache_salt, span.long_rope))
            token = int((logits_after(history) + bias).argmax())
            if self._chance.random() >= self.acceptance:
                token = (token + 1) % VOCABULARY
            slot.drafts.append(token)


def assert_within(limits, batch, extra_scoring_rows=0, drafter=None):
    """Assert that a GPU could run the batch."""
    spans = batch.spans
    assert 0 < sum(len(span.tokens) for span in spans) <= limits.max_tokens
    scored = [bool(span.targets) for span in spans for _ in range(span.num_samples)]
    assert len(spans) <= limits.max_rows and len(scored) <= limits.max_rows + extra_scoring_rows
    assert all(scored[limits.max_rows :])
    if batch.scores_in_passes:
        assert extra_scoring_rows and not batch.masked and not batch.returns_logits
    else:
        assert len(scored) <= limits.max_rows
    assert len({span.slot for span in spans}) == len(spans)
    for span in spans:
        end = end_of(span) + (1 + batch.num_drafts if span.proposes else 0)
        assert span.start < end <= limits.max_context and span.num_samples <= len(span.tokens)
        assert span.long_rope or end <= limits.longrope_threshold
        assert blocks_for(end) <= len(span.block_table) <= blocks_for(limits.max_context)
        assert 0 <= span.slot < limits.max_batch and max(span.block_table) < limits.num_blocks
        assert not span.masked or (batch.masked and span.sampler.has_penalties)
        assert min(span.tokens) >= 0 or set(span.tokens) == {~span.slot}
        assert span.num_samples or span.next_token >= 0

    chunks = [span for span in spans if len(span.tokens) > 1 and not batch.verifies]
    assert len(chunks) <= MAX_CHUNKS and not any(span.in_slot for span in chunks)
    proposing = [span for span in spans if span.proposes]
    assert all(span.num_samples and not span.targets for span in proposing)
    assert (1 + batch.num_drafts) * len(spans if batch.verifies else proposing) <= limits.max_rows
    if batch.verifies:
        assert all(span.in_slot and span.num_samples == len(span.tokens) for span in spans)
        assert max(span.num_samples for span in spans) <= 1 + batch.num_drafts
    if batch.verifies or proposing:
        assert batch.updates_drafter and batch.num_drafts in drafter.choices
    assert batch.updates_drafter or not (drafter and chunks)
    assert drafter or not batch.updates_drafter

"""The real loop around a `StrictExecutor`, with checks of every block and every token."""

import itertools
import math
import random
import sys
import zlib
from collections import Counter

import numpy as np

from tests.core.strict_executor import VOCABULARY, StrictExecutor, cache_entries, logits_after
from trtgen.core.loop import Loop
from trtgen.executor.limits import Limits
from trtgen.kernels.sampling.reference import PenaltyState, sample
from trtgen.kernels.sampling.sampler import DEAD_END, Sampler
from trtgen.kernels.span import BLOCK_SIZE
from trtgen.request import Request, RequestStats
from trtgen.sampling_params import SamplingParams

RECURRENT = {"recurrent": True, "window": 2}  # The limits of a recurrent model.


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def mask_after(output):
    """Return a mask that is a hash of the output. Now and then it allows nothing."""
    number = zlib.crc32(bytes(output))
    return (number % 31 + 1).to_bytes(4, "little") if number % 150 != 1 else DEAD_END


class HashGuide:
    _origin = _matcher = None  # It has no grammar whose masks could be computed ahead.

    def __init__(self):
        self.output = []

    def forget(self):
        self.output = []

    def needs_mask(self, index):
        return True

    def follow(self, tokens, prompt_length):
        self.output += tokens[prompt_length + len(self.output) :]

    def masks(self, drafts):
        return [mask_after([*self.output, *drafts[:n]]) for n in range(len(drafts) + 1)]


class Run:
    """A request, and all that its client has received. `sequence` is the core's own state."""

    def __init__(self, loop, request):
        self.request = request
        self.samples, self.arrivals, self.scores, self.logits = [], [], [], []
        self.stats = RequestStats()
        self.ending = None
        self.aborted = False
        self._latest = None
        loop.add_request(request, self._receive, HashGuide() if request.params.masked else None)
        self.sequence = loop._sequences.get(request.id)

    @property
    def tokens(self):
        return self.request.prompt + [sample.token for sample in self.samples]

    @property
    def cached_tokens(self):
        return self.stats.num_cached_tokens

    def _receive(self, output):
        if output is self._latest:
            return
        assert output.request_id == self.request.id and not (self.ending or self.aborted)
        if output.samples:
            assert output.start == len(self.samples)
            self.samples += output.samples
            self.arrivals += [output.timestamp] * len(output.samples)
        if output.scores:
            assert output.start == len(self.scores) and not self.samples
            self.scores += output.scores
        if output.logits:
            assert output.start == len(self.logits)
            self.logits += output.logits.tolist()
        self.stats, self.ending, self._latest = output.stats, output.ending, output


class Simulation:
    def __init__(self, depth=4, drafter=None, gap_budget=None, prefix_caching=True, **limits):
        defaults = {"max_context": 1024, "max_batch": 8, "num_blocks": 128}
        self.limits = Limits(**defaults | limits)
        self.executor = StrictExecutor(self.limits, depth, drafter)
        self.loop = Loop(self.executor, gap_budget, prefix_caching)
        self.batches = self.executor.batches

    def submit(self, prompt, limit=1, streamed=False, repeatable=False, client="", **options):
        limit = min(limit, self.limits.max_context - len(prompt))
        params = SamplingParams(max_new_tokens=limit, logprobs=0, **options)
        request = Request(
            prompt=prompt, params=params, streamed=streamed, repeatable=repeatable, client=client
        )
        return Run(self.loop, request)

    def submit_for_logits(self, prompt):
        params = SamplingParams(max_new_tokens=0)
        return Run(self.loop, Request(prompt=prompt, params=params, returns_logits=True))

    def abort(self, run):
        self.loop.abort_request(run.request.id)
        run.aborted = True

    def step(self, count=1):
        for _ in range(count):
            self.loop.wait_for_a_step()
            assert_blocks_are_accounted_for(self.loop.scheduler)

    def finish(self, *runs):
        """Run requests to their end, and check their outputs. A request that starves fails."""
        for _ in range(20_000):
            if all(run.ending or run.aborted for run in runs):
                break
            self.step()
        for run in runs:
            assert run.ending or run.aborted
            assert_as_alone(run, self.limits.longrope_threshold)

    def run(self, prompt, limit=1, **options):
        run = self.submit(prompt, limit, **options)
        self.finish(run)
        return run

    def sizes(self):
        """Return the number of tokens in each span of each batch since the last call."""
        sizes = [[len(span.tokens) for span in batch.spans] for batch in self.batches]
        self.batches.clear()
        return sizes


def assert_as_alone(run, longrope_threshold=math.inf):
    """Compare with a fresh pass for each token, without a scheduler, a KV cache or drafts."""
    request = run.request
    prompt, params = request.prompt, request.params
    history = cache_entries(prompt, None, len(prompt) > longrope_threshold)
    for end, row in enumerate(run.logits, 1):
        assert row == logits_after(history[:end]).tolist()
    for end, score in enumerate(run.scores, 1):
        logits = logits_after(history[:end]).astype(np.float64)
        assert score.token == prompt[end]
        assert abs(score.logprob - logits[prompt[end]] + np.logaddexp.reduce(logits)) < 1e-5

    tokens = list(prompt)
    ending = None if params.max_new_tokens else "length"
    penalties = PenaltyState(VOCABULARY, Sampler.of(params).penalties(prompt, []))
    for given in run.samples:
        history = cache_entries(tokens, params.cache_salt, len(tokens) > longrope_threshold)
        mask = mask_after(tokens[len(prompt) :]) if params.masked else None
        expected = sample(params, logits_after(history), len(tokens), penalties, mask=mask)
        assert (given.token, given.logprob, ending) == (expected.token, expected.logprob, None)
        tokens.append(given.token)
        penalties.count(given.token)
        if given.token in params.stop_token_ids:
            ending = "stop"
        elif len(tokens) == len(prompt) + params.max_new_tokens:
            ending = "length"
    if not ending and params.masked and mask_after(tokens[len(prompt) :]) == DEAD_END:
        ending = "dead_end"
    if not run.aborted:
        assert run.ending == ending
        assert len(run.scores) == request.num_scores
        assert len(run.logits) == (len(prompt) if request.returns_logits else 0)


def assert_blocks_are_accounted_for(scheduler):
    running, cache = scheduler.running, scheduler.cache
    assert not any(s.blocks.table or s.blocks.hybrid_table for s in scheduler.waiting)
    _assert_held(cache.pool, {s: s.blocks.table for s in running})
    if hasattr(cache, "hybrid_pool"):
        _assert_held(cache.hybrid_pool, {s: s.blocks.hybrid_table for s in running})


def _assert_held(pool, tables):
    held = Counter(block for table in tables.values() for block in table if block >= 0)
    blocks = range(len(pool.ref_counts))
    assert pool.ref_counts == [held[block] for block in blocks]
    assert sorted([*held, *pool._empty, *pool._evictable]) == list(blocks)
    assert {block: key for key, block in pool.cached.items()} == pool._hashes
    assert pool._evictable.keys() == pool._hashes.keys() - held.keys()
    for sequence, table in tables.items():
        unwritten = set(table[sequence.num_computed // BLOCK_SIZE :]) - {-1}
        assert all(held[b] == table.count(b) and b not in pool._hashes for b in unwritten)


def interrupted_at(line, loop, work, max_visits=3):
    """Raise KeyboardInterrupt at that line of the loop's steps. Return False if there are fewer.

    Only the first `max_visits` visits of each line count.
    """
    lines = itertools.count()
    visits = Counter()

    def trace(frame, event, _):
        modules = "trtgen.core", "trtgen.executor", "trtgen.parsing.output_processor"
        if not frame.f_globals["__name__"].startswith(modules):
            return None
        if event == "line" and loop._interrupted:
            place = frame.f_code.co_filename, frame.f_lineno
            visits[place] += 1
            if visits[place] <= max_visits and next(lines) == line:
                raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False

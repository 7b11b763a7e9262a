"""Comparing a draft head's logits with those of its makers' implementation in FP32."""

from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from trtgen.diagnostics.comparison import Comparison, Floats, Tolerance, compare_logits
from trtgen.engine.draft_head import DraftHeadEngine
from trtgen.engine.folder import Engine
from trtgen.errors import ArgumentError
from trtgen.executor.protocol import Executor
from trtgen.graph.draft_heads import NEVER
from trtgen.kernels.sampling.sampler import REJECTED
from trtgen.kernels.span import Span, blocks_for, own_blocks
from trtgen.loading import Loader
from trtgen.models.source import locate_checkpoint
from trtgen.reporting import progress
from trtgen.step.batch import Batch
from trtgen.step.drafters.catalog import open_draft_engine

if TYPE_CHECKING:
    from trtgen.diagnostics.original_heads import OriginalHead

DRAFT_STEP = "draft-"  # A comparison's name is this and the number of drafts.
PROMPT_TOKENS = 120  # The answer then crosses the end of a block of the KV cache.
NUM_STEPS = 8


class Proposal(NamedTuple):
    tokens: list[int]  # The sequence so far, with the token that was sampled last.
    drafts: list[int]
    logits: Floats  # The logits of the last drafts, which came from the head's last pass.


def proposals(
    executor: Executor, prompts: Sequence[list[int]], num_drafts: int, num_steps: int
) -> Iterator[Proposal]:
    """Decode the prompts greedily with speculation, and yield each proposal of each step."""
    texts = [list(prompt) for prompt in prompts]
    num_blocks = blocks_for(max(map(len, prompts)) + num_steps * (1 + num_drafts))
    all_blocks = own_blocks(executor.limits.max_context * len(prompts))
    for step in range(num_steps):
        spans = []
        for slot, text in enumerate(texts):
            span = Span(
                tokens=[~slot] * (1 + num_drafts) if step else list(text),
                start=len(text) - 1 if step else 0,
                block_table=all_blocks[slot * num_blocks : (slot + 1) * num_blocks],
                num_samples=1 + num_drafts if step else 1,
                slot=slot,
                proposes=True,
            )
            if executor.limits.recurrent:  # A sequence has one state, which follows its tokens.
                num_passed = blocks_for(len(prompts[slot])) - 1
                span.hybrid_table = array(
                    "i", [-1] * num_passed + [slot] * (num_blocks - num_passed)
                )
            spans.append(span)
        executor.submit(
            Batch(spans, verifies=step > 0, updates_drafter=True, num_drafts=num_drafts)
        )
        sampled = np.reshape(
            [sample.token for sample in executor.collect().samples], (len(texts), -1)
        )
        logits = draft_logits(executor, len(texts), num_drafts)
        for slot, text in enumerate(texts):
            text += [int(token) for token in sampled[slot] if token != REJECTED]
            yield Proposal(list(text), executor.drafts(slot), logits[slot])


def draft_logits(executor: Any, num_sequences: int, num_drafts: int) -> Floats:
    """Return each sequence's rows of the last pass. A block's first row is for no draft."""
    is_block = executor.model.drafter.num_passes(2) == 1
    num_rows = 1 + num_drafts if is_block else 1
    logits: Floats = executor.model.logits(num_sequences * num_rows).copy()
    return logits.reshape(num_sequences, num_rows, -1)[:, -num_drafts:]


def open_head(engine: Engine, loader: Loader) -> DraftHeadEngine | None:
    """Open the draft head that the loader speculates with, if it speculates."""
    speculate = loader.config.speculate
    if speculate is None:
        return None
    head = open_draft_engine(speculate, engine)
    if not isinstance(head, DraftHeadEngine):
        raise ArgumentError(
            f'verify compares draft heads and "mtp" with their originals, and {speculate} is '
            "neither. A draft model can be verified on its own."
        )
    return head


def load_original_of(head: DraftHeadEngine, target: Any, checkpoint: Path) -> "OriginalHead":
    """Load the head's original implementation. `target` is transformers' model of `checkpoint`."""
    from trtgen.diagnostics.original_heads import load_original_head  # It imports torch.

    method = head.config.method
    folder = checkpoint if method == "mtp" else locate_checkpoint(head.manifest.source)
    return load_original_head(method, folder, target, checkpoint)


def compare_head(
    executor: Executor,
    original: "OriginalHead",
    tokens: list[int],
    tolerance: Tolerance,
    rerouted: bool,
) -> list[Comparison]:
    """Compare the drafts after a prompt and after each step, for each number of drafts."""
    max_context = executor.limits.max_context
    comparisons = []
    draft_counts = executor.drafter.choices if executor.drafter else ()
    for num_drafts in draft_counts:
        num_steps = min(NUM_STEPS, max_context // (2 * (1 + num_drafts)))
        prompt = tokens[: min(PROMPT_TOKENS, max_context - num_steps * (1 + num_drafts))]
        steps = proposals(executor, [prompt], num_drafts, num_steps)
        pairs: list[tuple[Floats, Floats]] = []
        for text, drafts, logits in progress(steps, "Comparing drafts", num_steps):
            expected = original.logits(text, drafts)[-len(logits) :]
            pairs += map(_where_both_choose, logits, expected)
        ours = enumerate(logits for logits, _ in pairs)
        theirs = [expected for _, expected in pairs]
        name = f"{DRAFT_STEP}{num_drafts}"
        comparisons.append(compare_logits(name, ours, theirs, tolerance, rerouted))
    return comparisons


def _where_both_choose(logits: Floats, expected: Floats) -> tuple[Floats, Floats]:
    """Keep the tokens that both can choose, and remove the offset, which does not matter.

    Rounding may swap DFlash 2's last candidates. If most tokens differ, the logits become NaN.
    """
    possible = logits > NEVER
    shared = possible & np.isfinite(expected)
    if 2 * shared.sum() <= possible.sum():
        return np.full(2, np.nan, np.float32), np.arange(2, dtype=np.float32)
    return logits[shared] - logits[shared].mean(), expected[shared] - expected[shared].mean()

"""The arithmetic of DFlash 2's convolution and selector.

A pass has the blocks of all its sequences one after another, with a row for each token. Nothing
here depends on the size of a block, so one plan serves every number of drafts.
"""

import math

import numpy as np

from trtgen.graph.builder import FLOAT32, INT32, Value
from trtgen.graph.matmuls import add_all
from trtgen.graph.modules import Modules

INT64 = np.dtype(np.int64)
DISTANCES = (1, 2, 4, 8)  # Doubling covers a block of up to 16 tokens.


def convolve(
    x: Value,
    learned: Value,  # [1, taps, groups, group_size]
    computed: Value,  # [tokens, taps, groups, 1]
    block_offsets: Value,  # [tokens, 1]
    num_taps: int,
    row_shape: tuple[int, int],  # The number of groups, and their size.
) -> Value:
    """Mix each row with the rows before it in its block. Tap n weighs the row that is n earlier."""
    width = math.prod(row_shape)
    terms = []
    for tap in range(num_taps):
        rows = x
        if tap:
            is_before_block = block_offsets.op("Less", x.graph.constant(tap, INT32), dtype=np.bool_)
            zero = x.graph.constant(0, FLOAT32)
            rows = is_before_block.op("Where", zero, _earlier(x, tap, width), dtype=FLOAT32)
        kernel = computed.slice(1, tap, tap + 1) + learned.slice(1, tap, tap + 1)
        terms.append(rows.reshape(-1, 1, *row_shape) * kernel)
    return add_all(terms).reshape(-1, width)


def top_candidates(logits: Value, vocabulary: int, top_k: int) -> tuple[Value, Value]:
    """Return the `top_k` highest logits of each row, and their token ids.

    Those all lie in the `top_k` groups of tokens with the highest maximum. So two searches of a few
    thousand values each replace one of the whole vocabulary.
    """
    graph = logits.graph
    group_size = 2 ** int(math.log2(vocabulary / top_k) / 2)
    if num_spare := -vocabulary % group_size:
        lowest = graph.constant(np.finfo(np.float32).min, FLOAT32)
        logits = logits.op("Pad", graph.constant([0, 0, 0, num_spare]), lowest)
    groups = logits.reshape(-1, (vocabulary + num_spare) // group_size, group_size)
    _, best_groups = _top_k(groups.max(2), top_k)

    best_groups = best_groups.expand(2)
    members = groups.op("GatherElements", best_groups.broadcast(1, 1, group_size), axis=1)
    member_ids = best_groups * group_size + graph.constant(np.arange(group_size), INT32)
    best, places = _top_k(members.reshape(-1, top_k * group_size), top_k)
    ids = member_ids.reshape(-1, top_k * group_size).op("GatherElements", places, axis=1)
    return best, ids


def score_candidates(
    modules: Modules, hidden: Value, candidates: Value, logits: Value, top_k: int
) -> Value:
    """Score each row's candidates, given that every earlier row has chosen its best one.

    Each row's choice depends on the one before. To avoid a kernel for each row in turn, all rows
    first find their choice for every possible predecessor, and these tables are then composed.
    """
    predecessors = modules.matrices["predecessor_codebook"].lookup(_earlier(candidates, 1, top_k))
    successors = modules.matrices["successor_codebook"].lookup(candidates)
    pairs = (predecessors * hidden.expand(1)).op("MatMul", successors.transpose(0, 2, 1))
    scores = pairs + logits.expand(1)  # [tokens, predecessor, candidate]

    # A block's first row has one candidate `top_k` times. The table of its second row is therefore
    # constant, and so is every composition that reaches back to that row or further.
    choices = scores.op("ArgMax", axis=2, keepdims=0, dtype=INT64).cast(INT32)
    for distance in DISTANCES:
        choices = choices.op("GatherElements", _earlier(choices, distance, top_k), axis=1)
    chosen_predecessors = _earlier(choices, 1, top_k).expand(1)
    return scores.op("GatherElements", chosen_predecessors, axis=1).reshape(-1, top_k)


def scatter_scores(scores: Value, candidates: Value, vocabulary: int, others: float) -> Value:
    """Return rows as wide as the vocabulary, with the scores at their candidates' token ids."""
    graph = scores.graph
    # A row of padding may hold any ids.
    ids = candidates.op("Max", graph.constant(0, INT32))
    ids = ids.op("Min", graph.constant(vocabulary - 1, INT32))
    background = ((ids.slice(1, 0, 1) * 0).cast(FLOAT32) + others).broadcast(1, vocabulary)
    return background.op("ScatterElements", ids, scores, axis=1)


def _earlier(x: Value, distance: int, width: int) -> Value:
    """Give each row the values of the row that is `distance` earlier, or zeros if there is none."""
    zeros = x.graph.constant(np.zeros((distance, width)), x.dtype)
    return zeros.concat(0, x).slice(0, 0, -distance)


def _top_k(x: Value, k: int) -> tuple[Value, Value]:
    """Return the highest values of each row and their columns, which are a node's two outputs."""
    values = x.op("TopK", x.graph.constant([k]), axis=1)
    columns = Value(x.graph, f"{values.name}_columns", INT64)
    x.graph.model.graph.node[-1].output.append(columns.name)
    return values, columns.cast(INT32)

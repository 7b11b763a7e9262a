"""Verifying an engine whose large steps quantize their activations (W8A8).

No reference can round activations as the engine does: the tiniest difference in a value changes how
it is rounded, and the layers magnify that. So `verify` first checks the engine strictly, without
that rounding. A second pass then allows the error that the build measured for it on the CPU.
"""

import copy
import math
from contextlib import closing
from dataclasses import replace

from trtgen.diagnostics.comparison import Comparison, Floats, Tolerance, compare_logits, perplexity
from trtgen.engine.folder import Engine
from trtgen.executor.checks import W8A8_MARGIN, may_reroute, replay
from trtgen.graph.w8a8 import MIN_TOKENS
from trtgen.loading import Loader

W8A8_STEP = "w8a8-"  # The prefix of the second pass's steps in the report.


def without_w8a8(engine: Engine) -> Engine:
    """Return a view of the engine in which all activations keep its dtype."""
    packings = {
        module: replace(packing, quantizes_activations=False)
        for module, packing in engine.precision.packings.items()
    }
    view = copy.copy(engine)
    view.precision = engine.precision._replace(packings=packings)
    return view


def compare_w8a8(
    engine: Engine, loader: Loader, tokens: list[int], expected: Floats, tolerance: Tolerance
) -> tuple[list[Comparison], float]:
    """Compare the steps that are large enough for W8A8. Also return the text's perplexity."""
    allowed = tolerance.relative_error + W8A8_MARGIN * engine.manifest.w8a8_error
    tolerance = Tolerance(relative_error=allowed, kl=math.inf)
    rerouted = may_reroute(engine)
    # The text is read in steps of nearly `max_rows` tokens, and these must be large enough.
    limits = loader.limits(engine)
    limits = replace(limits, max_batch=max(limits.max_batch, MIN_TOKENS))
    executor = replace(loader, gpu_lowering=True).executor(engine, limits, check=False)
    with closing(executor):
        (text_step, replayed_text), *other_steps = replay(executor, tokens)
        text_logits = list(replayed_text)
        steps = [(text_step, iter(text_logits))]
        steps += [each for each in other_steps if int(each[0].rpartition("-")[2]) >= MIN_TOKENS]
        comparisons = [
            compare_logits(W8A8_STEP + step, replayed, expected, tolerance, rerouted)
            for step, replayed in steps
        ]
    return comparisons, perplexity((row for _, row in text_logits), tokens)

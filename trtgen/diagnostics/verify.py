"""Comparing every kind of step of an engine with transformers in FP32."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from importlib.resources import files
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from trtgen.diagnostics.comparison import (
    Comparison,
    Floats,
    Tolerance,
    compare_logits,
    first_divergence,
    perplexity,
)
from trtgen.diagnostics.original import decoder_layers, load_original
from trtgen.diagnostics.verify_head import DRAFT_STEP, compare_head, load_original_of, open_head
from trtgen.diagnostics.verify_images import IMAGE_STEP, compare_image
from trtgen.diagnostics.verify_w8a8 import W8A8_STEP, compare_w8a8, without_w8a8
from trtgen.engine.folder import Engine
from trtgen.errors import TrtgenError, whole_number
from trtgen.executor.checks import may_reroute, replay
from trtgen.inputs.tokenizer import Tokenizer
from trtgen.kernels.span import BLOCK_SIZE, Span, own_blocks
from trtgen.loading import Loader
from trtgen.models.source import fingerprint, locate_checkpoint
from trtgen.reporting import log, progress

TOLERANCES = {
    "float32": Tolerance(relative_error=0.01, kl=5e-5),
    "float16": Tolerance(relative_error=0.03, kl=1e-3),
    "bfloat16": Tolerance(relative_error=0.2, kl=0.03),
}
# This tolerance is for the matrices in int8, which are not rounded for transformers. An engine in
# int4 or fp8 has some too. Such a divergence adds about 2% to the perplexity.
QUANTIZED_TOLERANCE = Tolerance(relative_error=0.2, kl=0.02)
# The rounding to these formats would hide a fault, so transformers gets its layers rounded alike.
COARSE_FORMATS = "int4", "fp8", "fp8-dynamic"

NUM_TRACED_TOKENS = BLOCK_SIZE  # The hidden states of this many first tokens are compared.
TEXT = "persuasion.txt"  # Chapter 2 of Jane Austen's Persuasion (1817), in the public domain.


class Expected(NamedTuple):
    """What transformers computes for a text."""

    logits: Floats
    hidden_states: Floats  # The first layer's input and each layer's output, for the first tokens.


@dataclass(frozen=True)
class Report:
    title: str
    comparisons: list[Comparison]
    divergence: str | None  # The first place where the hidden states are wrong.
    # The text's perplexity under the engine, and under transformers.
    perplexities: tuple[float, float]
    w8a8_perplexity: float | None = None  # With 8-bit activations, if the engine has them.

    @property
    def passed(self) -> bool:
        return all(comparison.passed for comparison in self.comparisons)

    @property
    def verdict(self) -> str:
        if self.passed:
            return "PASSED: the engine agrees with transformers."
        if all(each.passed or each.step == IMAGE_STEP for each in self.comparisons):
            return "FAILED: text agrees, so the vision encoder or its features are at fault."
        if self.divergence:
            return f"FAILED: the engine first diverges in {self.divergence}."
        if all(each.passed or each.step.startswith(DRAFT_STEP) for each in self.comparisons):
            return "FAILED: the draft head differs from its original. The text is still right."
        if all(each.passed or each.step.startswith(W8A8_STEP) for each in self.comparisons):
            return "FAILED: only the steps with 8-bit activations differ."
        return "FAILED: the layers agree in a prompt, so the failed steps' plans are at fault."

    def __rich_console__(self, *_: object) -> Iterator[RenderableType]:
        table = Table("step", "positions", "max error", "relative", "top-1", "KL", "", box=None)
        table.columns[0].no_wrap = True
        for comparison in self.comparisons:
            table.add_row(
                comparison.step,
                str(comparison.positions),
                f"{comparison.max_error:.2g}",
                f"{comparison.relative_error:.1e}",
                f"{comparison.top1:.0%}",
                f"{comparison.kl:.1e}",
                "ok" if comparison.passed else "FAIL",
            )
        ours, theirs = self.perplexities
        change = ours / theirs - 1
        yield Text(self.title)
        yield table
        yield Text(f"Perplexity: {ours:.2f}, against {theirs:.2f} in transformers ({change:+.2%})")
        if self.w8a8_perplexity is not None:
            cost = self.w8a8_perplexity / ours - 1
            yield Text(f"With 8-bit activations: {self.w8a8_perplexity:.2f} ({cost:+.2%} more)")
        yield Text(self.verdict)


def verify(engine: Engine, loader: Loader, length: int, checkpoint: str | None = None) -> Report:
    """Run a text of up to `length` tokens in each kind of step. The CPU runs the GPU's graphs.

    If the loader speculates with a draft head, that head is compared with its original too.
    """
    head = open_head(engine, loader)
    manifest = engine.manifest
    limits = loader.limits(engine)
    length = whole_number("tokens", length, 2)
    tokens = _text_tokens(engine, min(length, limits.max_context, engine.config.longrope_threshold))
    tolerance = _tolerance(manifest.dtype, quantized=bool(manifest.quantize))
    rerouted = may_reroute(engine)

    folder = _find_checkpoint(engine, checkpoint)
    original = load_original(folder)
    expected = _run_transformers(original, engine, tokens)
    original_perplexity = perplexity(expected.logits, tokens)
    if manifest.quantize in COARSE_FORMATS:
        del original  # Two models in FP32 may not fit in memory.
        original = load_original(folder, rounded_as=manifest)
        expected = _run_transformers(original, engine, tokens)
    original_head = load_original_of(head, original, folder) if head else None
    del original

    strict = without_w8a8(engine)
    executor = replace(loader, gpu_lowering=True).executor(strict, limits, head, check=False)
    with closing(executor):
        (text_step, replayed_text), *other_steps = replay(executor, tokens)
        text_logits = list(replayed_text)
        steps = [(text_step, iter(text_logits)), *other_steps]
        comparisons = [
            compare_logits(step, replayed, expected.logits, tolerance, rerouted)
            for step, replayed in progress(steps, "Comparing", len(steps))
        ]
        traced = tokens[:NUM_TRACED_TOKENS]
        span = Span(traced, start=0, block_table=own_blocks(len(traced)))
        states = np.stack(list(executor.model.hidden_states(span)))  # type: ignore[union-attr]
        if head and original_head:
            quantized = bool(manifest.quantize or head.precision.packings)
            head_tolerance = _tolerance(head.manifest.dtype, quantized)
            comparisons += compare_head(executor, original_head, tokens, head_tolerance, rerouted)
        if executor.encoder:
            rounded_as = manifest if manifest.quantize in COARSE_FORMATS else None
            original = load_original(folder, rounded_as, with_encoder=True)
            conventions = loader.conventions(engine, executor)
            comparisons += compare_image(
                executor, conventions, original, folder, tolerance, rerouted
            )

    divergence = first_divergence(states, expected.hidden_states, tolerance, rerouted)
    if divergence is None and not comparisons[0].passed:
        divergence = "the final norm or the head, or only at later positions"
    w8a8_perplexity = None
    if engine.precision.quantizes_activations:
        more, w8a8_perplexity = compare_w8a8(engine, loader, tokens, expected.logits, tolerance)
        comparisons += more
    precision = " and ".join(filter(None, (manifest.dtype, manifest.quantize)))
    return Report(
        title=f"{engine.folder} in {precision} on {executor.device}, {len(tokens)} tokens",
        comparisons=comparisons,
        divergence=divergence,
        perplexities=(perplexity((row for _, row in text_logits), tokens), original_perplexity),
        w8a8_perplexity=w8a8_perplexity,
    )


def _tolerance(dtype: str, quantized: bool) -> Tolerance:
    tolerance = TOLERANCES[dtype]
    if not quantized:
        return tolerance
    return Tolerance(*map(max, tolerance, QUANTIZED_TOLERANCE))


def _text_tokens(engine: Engine, length: int) -> list[int]:
    """Return the tokens of `TEXT`, or random ones for an engine without a tokenizer."""
    vocab_size = engine.config.vocabulary
    if engine.conventions.tokenizer is None:
        return list(map(int, np.random.default_rng(0).integers(vocab_size, size=length)))
    text = files(__package__).joinpath(TEXT).read_text("utf-8")
    tokenizer = Tokenizer(engine.conventions, vocab_size, max_context=len(text))
    return list(islice(cycle(tokenizer.split(text)), length))


def _find_checkpoint(engine: Engine, named: str | None) -> Path:
    """Locate the checkpoint that the user has named, or else the one in the manifest."""
    try:
        folder = locate_checkpoint(named or engine.manifest.source)
    except TrtgenError as error:
        raise TrtgenError(f"{error}\nName the engine's checkpoint with --checkpoint.") from error
    # The fingerprint in format 1 is of sizes and times, which a mere copy changes.
    if named is None and engine.checksummed and fingerprint(folder) != engine.manifest.fingerprint:
        log.warning(f"The files in {folder} are not the ones that the engine was built from.")
    return folder


def _run_transformers(model: Any, engine: Engine, tokens: list[int]) -> Expected:
    import torch

    hf_config = model.config.get_text_config()
    sizes = hf_config.vocab_size, hf_config.num_hidden_layers, hf_config.hidden_size
    if sizes != (engine.config.vocabulary, engine.config.layers, engine.config.hidden):
        raise TrtgenError("The checkpoint holds a model of other sizes than the engine's.")
    # Our residual stream is Granite's divided by this multiplier. See families/granite.py.
    scale = hf_config.residual_multiplier if hf_config.model_type == "granite" else 1
    states = []

    def keep(output: Any) -> None:
        state = output[0] if isinstance(output, tuple) else output
        states.append(state.reshape(len(tokens), -1)[:NUM_TRACED_TOKENS].numpy() / scale)

    layers = decoder_layers(model)
    with ExitStack() as hooks, torch.no_grad():
        hooks.enter_context(layers[0].register_forward_pre_hook(lambda _, inputs: keep(inputs)))
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda _, __, output: keep(output)))
        logits = model(torch.tensor([tokens])).logits[0].numpy()
    return Expected(logits, np.stack(states))

"""Comparing every kind of step of an engine with transformers in FP32."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.resources import files
from itertools import cycle, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from trtgen.diagnostics.original import load_original
from trtgen.engine.folder import Engine
from trtgen.errors import TrtgenError, whole_number
from trtgen.executor.checks import may_reroute, relative_error, replay, without_outliers
from trtgen.inputs.tokenizer import Tokenizer
from trtgen.kernels.span import BLOCK_SIZE, Span, own_blocks
from trtgen.loading import Loader
from trtgen.models.source import fingerprint, locate_checkpoint
from trtgen.reporting import log, progress

Floats = NDArray[np.float32]

# The most that passes: a relative error, and a mean KL divergence in nats.
TOLERANCES = {"float32": (0.01, 5e-5), "float16": (0.03, 1e-3), "bfloat16": (0.2, 0.03)}
TOLERANCES["int8"] = (0.2, 0.02)  # such a divergence adds about 2% to the perplexity
COARSE = "int4", "fp8"  # these would hide a fault, so transformers gets its layers rounded alike
TOLERANCES |= dict.fromkeys(COARSE, TOLERANCES["int8"])  # for their head and embedding
TRACED = BLOCK_SIZE  # the tokens whose hidden states are compared
TEXT = "persuasion.txt"  # chapter 2 of Jane Austen's Persuasion (1817), in the public domain


@dataclass(frozen=True)
class Comparison:
    step: str
    positions: int
    max_error: float  # in a logit
    relative_error: float  # the largest, without outliers
    top1: float  # the share of positions where the best token is the same
    kl: float
    passed: bool


@dataclass(frozen=True)
class Report:
    title: str
    comparisons: list[Comparison]
    divergence: str | None  # the first place where the hidden states are wrong
    perplexities: tuple[float, float]  # of the text, by the engine and by transformers

    @property
    def passed(self) -> bool:
        return all(comparison.passed for comparison in self.comparisons)

    @property
    def verdict(self) -> str:
        if self.passed:
            return "PASSED: the engine agrees with transformers."
        if self.divergence:
            return f"FAILED: the engine first diverges in {self.divergence}."
        return "FAILED: the layers agree in a prompt, so the failed steps' plans are at fault."

    def __rich_console__(self, *_: object) -> Iterator[RenderableType]:
        table = Table("step", "positions", "max error", "relative", "top-1", "KL", "", box=None)
        table.columns[0].no_wrap = True
        for c in self.comparisons:
            figures = (
                f"{c.max_error:.2g}",
                f"{c.relative_error:.1e}",
                f"{c.top1:.0%}",
                f"{c.kl:.1e}",
            )
            table.add_row(c.step, str(c.positions), *figures, "ok" if c.passed else "FAIL")
        ours, theirs = self.perplexities
        change = f"{ours:.2f}, against {theirs:.2f} in transformers ({ours / theirs - 1:+.2%})"
        yield from (Text(self.title), table, Text(f"Perplexity: {change}"), Text(self.verdict))


def verify(engine: Engine, loader: Loader, length: int, checkpoint: str | None = None) -> Report:
    """Run a text of up to `length` tokens in each kind of step. The CPU runs the GPU's graphs."""
    formats = [name for name in (engine.manifest.dtype, engine.manifest.quantize) if name]
    tolerance, length = (
        np.max([TOLERANCES[n] for n in formats], axis=0),
        whole_number("tokens", length, 2),
    )
    limits, rerouted = loader.limits(engine), may_reroute(engine)
    tokens = _tokens(engine, min(length, limits.max_context, engine.config.longrope_threshold))
    logits, hidden = _run_transformers(engine, tokens, checkpoint)
    theirs = _perplexity(logits, tokens)
    if engine.manifest.quantize in COARSE:
        logits, hidden = _run_transformers(engine, tokens, checkpoint, rounded=True)
    executor = replace(loader, gpu_lowering=True).executor(engine, limits, check=False)
    with closing(executor):
        steps = list(replay(executor, tokens))
        scored = list(steps[0][1])
        comparisons = [
            _compare(name, scored if name == "text" else ours, logits, rerouted, *tolerance)
            for name, ours in progress(steps, "Comparing", len(steps))
        ]
        start = Span(tokens[:TRACED], 0, own_blocks(min(TRACED, len(tokens))))
        states = np.stack(list(executor.model.hidden_states(start)))  # type: ignore[union-attr]
    divergence = _first_divergence(states, hidden, rerouted, tolerance[0])
    if divergence is None and not comparisons[0].passed:
        divergence = "the final norm or the head, or only at later positions"
    title = f"{engine.folder} in {' and '.join(formats)} on {executor.device}, {len(tokens)} tokens"
    perplexities = _perplexity([row for _, row in scored], tokens), theirs
    return Report(title, comparisons, divergence, perplexities)


def _tokens(engine: Engine, length: int) -> list[int]:
    if engine.conventions.tokenizer is None:
        return [
            int(t) for t in np.random.default_rng(0).integers(engine.config.vocabulary, size=length)
        ]
    text = files(__package__).joinpath(TEXT).read_text("utf-8")
    tokenizer = Tokenizer(engine.conventions, engine.config.vocabulary, max_context=len(text))
    return list(islice(cycle(tokenizer.split(text)), length))


@np.errstate(all="ignore")
def _perplexity(logits: Iterable[Floats], tokens: list[int]) -> float:
    pairs = zip(logits, tokens[1:], strict=False)
    surprises = [np.logaddexp.reduce(row.astype(np.float64)) - row[token] for row, token in pairs]
    return float(np.exp(np.mean(surprises)))


def _run_transformers(
    engine: Engine, tokens: list[int], source: str | None, rounded: bool = False
) -> tuple[Floats, Floats]:
    """The logits, and for the first tokens the input of the first layer and each layer's output."""
    try:
        folder = locate_checkpoint(source or engine.manifest.source)
    except TrtgenError as error:
        raise TrtgenError(f"{error}\nName the engine's checkpoint with --checkpoint.") from error
    # Format 1 recorded sizes and times, and not the content.
    checked = source is None and engine.checksummed and not rounded
    if checked and fingerprint(folder) != engine.manifest.fingerprint:
        log.warning(f"The files in {folder} are not the ones that the engine was built from.")
    model = load_original(folder, engine.manifest if rounded else None)
    import torch

    config = model.config.get_text_config()
    sizes = config.vocab_size, config.num_hidden_layers, config.hidden_size
    if sizes != (engine.config.vocabulary, engine.config.layers, engine.config.hidden):
        raise TrtgenError(f"{folder} holds a model of other sizes than the engine's.")

    states: list[Any] = []
    modules = model.get_decoder().modules()
    layers = next(module for module in modules if isinstance(module, torch.nn.ModuleList))
    layers[0].register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
    for layer in layers:
        layer.register_forward_hook(lambda _, __, output: states.append(output))
    with torch.no_grad():
        logits = model(torch.tensor([tokens])).logits[0].numpy()
    states = [state[0] if isinstance(state, tuple) else state for state in states]
    states = [state.reshape(len(tokens), -1).numpy() for state in states]
    scale = config.residual_multiplier if config.model_type == "granite" else 1  # see granite.py
    return logits, np.stack([state[:TRACED] / scale for state in states])


@np.errstate(all="ignore")  # an engine that gives NaN fails the comparisons, which is the point
def _compare(
    step: str,
    replayed: Iterable[tuple[int, Floats]],
    logits: Floats,
    rerouted: bool,
    relative: float,
    kl: float,
) -> Comparison:
    rows = []
    for position, ours in replayed:
        theirs = logits[position]
        p, q = (x - np.logaddexp.reduce(x.astype(np.float64)) for x in (theirs, ours))
        errors = np.abs(ours - theirs).max(), relative_error(ours, theirs)
        rows.append((position, *errors, ours.argmax() == theirs.argmax(), np.exp(p) @ (p - q)))
    positions, absolute, errors, agreements, divergences = np.transpose(rows)
    error = without_outliers(zip(positions, errors, strict=True), rerouted)
    divergence = without_outliers(enumerate(divergences), True) if rerouted else divergences.mean()
    passed = bool(error <= relative and divergence <= kl)
    return Comparison(step, len(rows), absolute.max(), error, agreements.mean(), divergence, passed)


@np.errstate(all="ignore")
def _first_divergence(
    hidden: Floats, expected: Floats, rerouted: bool, tolerance: float
) -> str | None:
    errors = np.linalg.norm(hidden - expected, axis=2) / np.linalg.norm(expected, axis=2)
    for place, error in enumerate((np.median if rerouted else np.max)(errors, axis=1)):
        if not error <= tolerance / 2:  # a fault is smaller where it starts than in the logits
            name = f"layer {place - 1}" if place else "the embedding"
            return f"{name}, whose output is off by {error:.2g} of its size"
    return None

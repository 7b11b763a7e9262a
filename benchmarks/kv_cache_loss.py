"""What does a KV cache in 8 bits lose? A real model reads one long text with each kind of cache."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray
from transformers import AutoTokenizer

from trtgen import Generator

from harness import Row
from harness.command import Command
from harness.models import Model
from harness.report import Report, Table

WINDOW = 1024  # The figures are means over this many positions, at the text's start and at its end.
TABLE = Table("The loss from an 8-bit KV cache", keys=("model", "positions", "kv_cache_dtype"))


def log_probabilities(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def compare(actual: NDArray[np.float32], plain: NDArray[np.float32], targets: list[int]) -> Row:
    """Compare log-probabilities with those from a cache in the engine's dtype."""
    return {
        "KL x 1000": 1000 * float((np.exp(plain) * (plain - actual)).sum(axis=1).mean()),
        "same top token %": 100 * float(np.mean(actual.argmax(axis=1) == plain.argmax(axis=1))),
        "perplexity": float(np.exp(-actual[np.arange(len(targets)), targets].mean())),
    }


def measure(model: Model, text: str, max_tokens: int, report: Report) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model.source)
    tokens = tokenizer.encode(text, verbose=False)[: min(max_tokens, model.max_positions)]
    settings = model.settings | {"max_context": len(tokens)}
    plain: dict[int, NDArray[np.float32]] = {}
    for kv_cache_dtype in "auto", "int8", "fp8":
        with Generator(
            model.source, model.device, kv_cache_dtype=kv_cache_dtype, **settings
        ) as generator:
            logits = generator.logits(tokens[:-1])
        for start in sorted({0, max(0, len(logits) - WINDOW)}):
            actual = log_probabilities(logits[start : start + WINDOW])
            end = start + len(actual)
            names = {
                "model": model.name,
                "positions": f"{start} to {end}",
                "kv_cache_dtype": kv_cache_dtype,
            }
            figures = compare(actual, plain.setdefault(start, actual), tokens[start + 1 : end + 1])
            report.add(TABLE, names | figures)


def main() -> None:
    command = Command(__doc__, ["HuggingFaceTB/SmolLM2-135M-Instruct"], "checkpoints or hub ids")
    command.add("--tokens", type=int, default=8192, help="the most tokens to read")
    command.add("--text", type=Path, help="a text file, instead of Python's language reference")
    with command.run() as (arguments, report):
        text = (
            arguments.text.read_text("utf-8-sig") if arguments.text else "\n".join(topics.values())
        )
        for name in arguments.models:
            measure(command.model(name), text, arguments.tokens, report)


if __name__ == "__main__":
    main()

"""The speed benchmark's part on speculative decoding. It needs real weights and real prompts."""

import time
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from trtgen import Generator, Result, build
from trtgen.engine.folder import Engine

from models import find_model
from tables import Row

PROMPTS = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text("utf-8"))
GREEDY, SAMPLED = {"temperature": 0}, {"temperature": 0.8, "top_p": 0.95, "top_k": 0, "seed": 0}
WORK = {
    "quoting": (PROMPTS["editing"] + PROMPTS["extraction"], GREEDY),
    "open-ended": (PROMPTS["open"], SAMPLED),
}
CONTEXT, NEW_TOKENS, REPEATS = 512, 256, 3
LOOP_NGRAM, LOOP_SHARE = 8, 0.2


class Answer(NamedTuple):
    result: Result
    seconds: float  # for the whole request


class Speculation:
    """`pair` is MODEL for n-grams, or MODEL=DRAFT."""

    def __init__(self, pair: str, device: str, dtype: str, folder: Path) -> None:
        model, *drafts = (find_model(name, dtype) for name in pair.split("="))
        self.names = {"model": model.name, "proposals": drafts[0].name if drafts else "ngram"}
        engine, *draft = (
            build(each.source, folder / str(n), dtype=dtype, max_context=CONTEXT, max_batch=1)
            for n, each in enumerate((model, *drafts))
        )
        self.chats = Engine(engine).conventions.chat_template is not None
        self.generators = [
            Generator(engine, device, reuse_cache=False, speculate=speculate)
            for speculate in (None, *(draft or ["ngram"]))
        ]

    def run(self) -> list[Row]:
        return [self.names | {"work": work} | self.compare(work) for work in WORK]

    def compare(self, work: str) -> Row:
        texts, options = WORK[work]
        asked = [[{"role": "user", "content": text}] if self.chats else text for text in texts]
        prompts = list(map(self.generators[0].encode, asked))
        options = options | {"max_new_tokens": NEW_TOKENS}
        answers = (answer(generator, prompts, options) for generator in self.generators)
        pairs = [
            pair
            for prompt, *pair in zip(prompts, *answers, strict=True)
            if not any(loops(prompt, each.result.token_ids) for each in pair)
        ]
        row: Row = {"counted": f"{len(pairs)} of {len(prompts)}"}
        if pairs:
            plain, fast = map(tokens_per_second, zip(*pairs, strict=True))
            rates = [
                rate for _, b in pairs if (rate := b.result.timings.acceptance_rate) is not None
            ]
            row |= {"plain": plain, "speculative": fast, "gain": fast / plain}
            row |= {"same": sum(a.result == b.result for a, b in pairs)}
            row |= {"accepted": fmean(rates) if rates else None}
        return row


def answer(generator: Generator, prompts: list[list[int]], options: dict[str, Any]) -> list[Answer]:
    """One after another, so that the steps which ran ahead of an ending delay the next request."""

    def timed() -> Iterator[Answer]:
        for prompt in prompts:
            started = time.perf_counter()
            yield Answer(generator.generate(prompt, **options), time.perf_counter() - started)

    runs = zip(*(list(timed()) for _ in range(REPEATS)), strict=True)
    return [Answer(each[-1].result, median(run.seconds for run in each)) for each in runs]


def tokens_per_second(answers: tuple[Answer, ...]) -> float:
    return sum(len(a.result.token_ids) for a in answers) / sum(a.seconds for a in answers)


def loops(prompt: list[int], new: list[int]) -> bool:
    """Whether much of an answer repeats itself, more often than the prompt does."""
    given, made = (
        Counter(zip(*(tokens[n:] for n in range(LOOP_NGRAM)), strict=False))
        for tokens in (prompt, new)
    )
    repeats = sum(max(0, count - max(1, given[ngram])) for ngram, count in made.items())
    return repeats > LOOP_SHARE * len(new)

"""Does speculative decoding pay? It needs real weights and real prompts."""

import time
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from trtgen import Generator, Result
from trtgen.models.conventions import read_conventions

from harness import Row
from harness.command import Command
from harness.report import Table

PROMPTS = tomllib.loads((Path(__file__).parent / "harness" / "prompts.toml").read_text("utf-8"))
GREEDY, SAMPLED = {"temperature": 0}, {"temperature": 0.8, "top_p": 0.95, "top_k": 0, "seed": 0}
WORK = {
    "quoting": (PROMPTS["editing"] + PROMPTS["extraction"], GREEDY),
    "open-ended": (PROMPTS["open"], SAMPLED),
}
CONTEXT, REPEATS = 512, 3
LOOP_NGRAM, LOOP_SHARE = 8, 0.2
TABLE = Table("Tokens/s of the answers that do not loop", ("model", "proposals", "work"))


class Answer(NamedTuple):
    result: Result
    seconds: float  # for the whole request


def compare(generators: list[Generator], asked: list[Any], options: dict[str, Any]) -> Row:
    prompts = list(map(generators[0].encode, asked))
    answers = (answer(generator, prompts, options) for generator in generators)
    pairs = [
        pair
        for prompt, *pair in zip(prompts, *answers, strict=True)
        if not any(loops(prompt, each.result.token_ids) for each in pair)
    ]
    row: Row = {"counted": f"{len(pairs)} of {len(prompts)}"}
    if pairs:
        plain, fast = map(tokens_per_second, zip(*pairs, strict=True))
        rates = [rate for _, b in pairs if (rate := b.result.timings.acceptance_rate) is not None]
        row |= {"same tokens": sum(a.result == b.result for a, b in pairs)}
        row |= {"plain": plain, "speculative": fast, "gain": fast / plain}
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


def main() -> None:
    command = Command(__doc__, ["smollm2", "gpt2=distilgpt2"], "MODEL for n-grams, or MODEL=DRAFT")
    command.add("--cases", nargs="+", choices=WORK, default=list(WORK))
    command.add("--new-tokens", type=int, default=256)
    with command.run() as (arguments, report):
        for pair in arguments.models:
            model, *drafts = map(command.model, pair.split("="))
            proposals, source = (drafts[0].name, drafts[0].source) if drafts else ("ngram", "ngram")
            settings = model.settings | {
                "max_context": CONTEXT,
                "max_batch": 1,
                "reuse_cache": False,
            }
            chats = read_conventions(model.source, Path(model.source)).chat_template is not None
            with (
                Generator(model.source, model.device, **settings) as plain,
                Generator(model.source, model.device, speculate=source, **settings) as fast,
            ):
                for work in arguments.cases:
                    texts, options = WORK[work]
                    asked = [[{"role": "user", "content": t}] if chats else t for t in texts]
                    options = options | {"max_new_tokens": arguments.new_tokens}
                    row = {"model": model.name, "proposals": proposals, "work": work}
                    report.add(TABLE, row | compare([plain, fast], asked, options))


if __name__ == "__main__":
    main()

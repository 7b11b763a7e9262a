"""Does speculative decoding pay? This needs real weights and real prompts."""

import argparse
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
from harness.models import Model
from harness.report import Table

PROMPTS = tomllib.loads((Path(__file__).parent / "harness" / "prompts.toml").read_text("utf-8"))
GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "top_k": 0, "seed": 0}
CASES = {
    "quoting": (PROMPTS["editing"] + PROMPTS["extraction"], GREEDY),
    "open-ended": (PROMPTS["open"], SAMPLED),
}
CONTEXT = 512
NUM_REPEATS = 3
# An answer loops if more than this share of its n-grams are repeats. Drafts would be too easy then.
LOOP_NGRAM = 8
LOOP_SHARE = 0.2
TABLE = Table("Tokens/s of the answers that do not loop", keys=("model", "drafts", "case"))


class Answer(NamedTuple):
    result: Result
    seconds: float  # This is the time of the whole request.


def compare(generators: list[Generator], asked: list[Any], options: Row) -> Row:
    """Run the prompts on a plain generator and on a speculative one, given in that order."""
    prompts = [generators[0].encode(prompt) for prompt in asked]
    all_answers = [answer_each(generator, prompts, options) for generator in generators]
    pairs = [
        pair
        for prompt, *pair in zip(prompts, *all_answers, strict=True)
        if not any(loops(prompt, answer.result.token_ids) for answer in pair)
    ]
    row: Row = {"counted": f"{len(pairs)} of {len(prompts)}"}
    if not pairs:
        return row
    plain_answers, speculative_answers = zip(*pairs, strict=True)
    rates = [answer.result.timings.acceptance_rate for answer in speculative_answers]
    rates = [rate for rate in rates if rate is not None]
    row["same tokens"] = sum(plain.result == speculative.result for plain, speculative in pairs)
    row["plain"] = tokens_per_second(plain_answers)
    row["speculative"] = tokens_per_second(speculative_answers)
    row["gain"] = row["speculative"] / row["plain"]
    row["accepted"] = fmean(rates) if rates else None
    return row


def answer_each(generator: Generator, prompts: list[list[int]], options: Row) -> list[Answer]:
    """Return each prompt's answer with its median time.

    The requests follow one another at once, so the steps that ran past an ending count too.
    """
    results = {}
    times: list[list[float]] = [[] for _ in prompts]
    for _ in range(NUM_REPEATS):
        for index, prompt in enumerate(prompts):
            started = time.perf_counter()
            results[index] = generator.generate(prompt, **options)
            times[index].append(time.perf_counter() - started)
    return [Answer(result, median(times[index])) for index, result in results.items()]


def tokens_per_second(answers: tuple[Answer, ...]) -> float:
    num_tokens = sum(len(answer.result.token_ids) for answer in answers)
    return num_tokens / sum(answer.seconds for answer in answers)


def loops(prompt: list[int], answer: list[int]) -> bool:
    """Tell whether much of an answer repeats itself more often than the prompt does."""
    in_prompt = count_ngrams(prompt)
    num_repeats = 0
    for ngram, count in count_ngrams(answer).items():
        num_allowed = max(1, in_prompt[ngram])
        num_repeats += max(0, count - num_allowed)
    return num_repeats > LOOP_SHARE * len(answer)


def count_ngrams(tokens: list[int]) -> Counter[tuple[int, ...]]:
    starts = range(len(tokens) - LOOP_NGRAM + 1)
    return Counter(tuple(tokens[start : start + LOOP_NGRAM]) for start in starts)


def rows_of(model: Model, draft: Model | None, arguments: argparse.Namespace) -> Iterator[Row]:
    """Yield the rows of one comparison. Without a draft model, the drafts are n-grams."""
    speculate = draft.source if draft else "ngram"
    settings = model.settings | {"max_context": CONTEXT, "max_batch": 1, "reuse_cache": False}
    is_chat_model = read_conventions(model.source, Path(model.source)).chat_template is not None
    with (
        Generator(model.source, model.device, **settings) as plain,
        Generator(model.source, model.device, speculate=speculate, **settings) as speculative,
    ):
        for case in arguments.cases:
            prompts, options = CASES[case]
            if is_chat_model:
                prompts = [[{"role": "user", "content": text}] for text in prompts]
            options = options | {"max_new_tokens": arguments.new_tokens}
            names = {"model": model.name, "drafts": draft.name if draft else "ngram", "case": case}
            yield names | compare([plain, speculative], prompts, options)


def main() -> None:
    command = Command(__doc__, ["smollm2", "gpt2=distilgpt2"], "MODEL for n-grams, or MODEL=DRAFT")
    command.add_choices("--cases", CASES)
    command.add("--new-tokens", type=int, default=256)
    with command.run() as (arguments, report):
        for text in arguments.models:
            name, _, draft_name = text.partition("=")
            draft = command.model(draft_name) if draft_name else None
            for row in rows_of(command.model(name), draft, arguments):
                report.add(TABLE, row)


if __name__ == "__main__":
    main()

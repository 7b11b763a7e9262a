"""Does a trained draft head pay? This trains a small DFlash head on a model's own answers.

The model invents most of the prompts itself. Others are composed from templates and from words of
its vocabulary. The head is timed on unseen prompts of both kinds, and on those of speculation.py.
"""

import argparse
import random
import re
import time
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer

from trtgen import Generator

from harness import Row
from harness.command import Command
from harness.dflash_training import BLOCK_SIZE, Trainer
from harness.models import Model
from harness.report import Table
from speculation import CONTEXT, GREEDY, PROMPTS, SAMPLED, compare

TEMPLATES = (
    "What does the word {a} mean?",
    "Explain {a} to a child.",
    "What is the difference between {a} and {b}?",
    "How is {a} related to {b}?",
    "Why is {a} important?",
    "Give me {n} tips about {a}.",
    "List {n} facts about {a}.",
    "What are the advantages and disadvantages of {a}?",
    "Tell me about the history of {a}.",
    "How do I get started with {a}?",
    "I have a problem with {a}. What should I do?",
    "Describe how {a} works, step by step.",
    "Write a short story about {a} and {b}.",
    "Write a poem about {a}.",
    "Write an email to a colleague about {a}.",
    "Write a dialogue between two friends about {a}.",
    "Plan a lesson of {m} minutes on {a}.",
    "Write a Python function that computes the {a} of a list.",
    "Write a Python class for {a} with a method for {b}.",
    "Write a JavaScript function that checks the {a} of a string.",
    "Write an SQL query that finds the {n} rows of the table {a} with the highest {b}.",
    "Give me a JSON object that describes {a}.",
    "A shop sells {m} items of {a} a day at {n} dollars each. How much does it earn in a week?",
    "Solve {n}x + {m} = 100, and explain each step.",
)
# These work on a passage, which is the start of an earlier answer.
PASSAGE_TEMPLATES = (
    "Summarize this text.\n\n{passage}",
    "Fix any mistakes in the following.\n\n{passage}",
    "Rewrite this in a more formal way.\n\n{passage}",
    "Repeat the text below.\n\n{passage}",
    "{passage}\n\nWhat are the main points above?",
)
NUM_HELD_OUT_WORDS = 200
NUM_TIMED_INVENTED = 12
PASSAGE_CHARACTERS = 320
MAX_INVENTED_TOKENS = 64
MAX_PROMPT_TOKENS = 120  # All texts are padded to the longest, which costs time and memory.
TRAINING = Table("Training", ("model",))
SPEED = Table(
    "Tokens/s of the answers that do not loop, on unseen prompts", ("model", "drafts", "prompts")
)

Pair = tuple[list[int], list[int]]


def common_words(checkpoint: str) -> list[str]:
    """Return common words from the start of a BPE vocabulary, which has the most frequent first."""
    tokenizer = Tokenizer.from_file(str(Path(checkpoint, "tokenizer.json")))
    tokens = tokenizer.decode_batch([[index] for index in range(2000, 20000)])
    return [token.strip() for token in tokens if re.fullmatch(r" [a-z]{6,}", token)]


def compose(words: list[str], count: int, rng: random.Random) -> list[str]:
    prompts = []
    for index in range(count):
        a, b = rng.sample(words, 2)
        template = TEMPLATES[index % len(TEMPLATES)]
        prompts.append(template.format(a=a, b=b, n=rng.randint(3, 9), m=rng.randint(10, 90)))
    return prompts


def chats(texts: list[str]) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": text}] for text in texts]


def invent(generator: Generator, count: int, seed: int) -> list[str]:
    """Let the model write the user's turn, and return the distinct prompts that it finishes."""
    turns = [generator.encode(chat) for chat in chats(["A", "B"])]
    start = next(index for index, (a, b) in enumerate(zip(*turns, strict=True)) if a != b)
    options = {"temperature": 1, "top_p": 0.98, "top_k": 0, "max_new_tokens": MAX_INVENTED_TOKENS}
    prompts = [{"prompt": turns[0][:start], "seed": seed + index} for index in range(count)]
    results = generator.generate(prompts, **options)
    return list(dict.fromkeys(each.text for each in results if each.finish_reason == "stop"))


def own_answers(generator: Generator, texts: list[str], new_tokens: int) -> list[Pair]:
    """Answer the prompts, and then a fifth as many that quote those answers."""
    rng = random.Random(0)
    pairs = []

    def answer(texts: list[str]) -> list[str]:
        prompts = [generator.encode(chat) for chat in chats(texts)]
        results = generator.generate(prompts, max_new_tokens=new_tokens, **GREEDY)
        pairs.extend(zip(prompts, (result.token_ids for result in results), strict=True))
        return [result.text for result in results]

    quoted = rng.sample(answer(texts), k=max(1, len(texts) // 5))
    passages = [text[:PASSAGE_CHARACTERS] for text in quoted]
    answer([rng.choice(PASSAGE_TEMPLATES).format(passage=passage) for passage in passages])
    rng.shuffle(pairs)
    return [pair for pair in pairs if len(pair[1]) > 1 and len(pair[0]) <= MAX_PROMPT_TOKENS]


def train(
    model: Model, words: list[str], unseen: list[str], folder: Path, arguments: argparse.Namespace
) -> Row:
    """Train a head and save it in `folder`. The prompts in `unseen` are left out."""
    settings = model.settings | {"max_context": CONTEXT}
    if model.device == "cuda":
        settings |= {"kv_cache_memory": 2**33, "max_batch": 1024}
    with Generator(model.source, model.device, **settings) as generator:
        started = time.perf_counter()
        num_composed = arguments.prompts // 5
        texts = invent(generator, arguments.prompts - num_composed, seed=2**20)
        texts += compose(words, num_composed, random.Random(0))
        texts = [text for text in texts if text not in unseen]
        pairs = own_answers(generator, texts, arguments.new_tokens)
        row = {"texts": len(pairs), "tokens": sum(len(answer) for _, answer in pairs)}
        row["generating (s)"] = time.perf_counter() - started
    trainer = Trainer(model.source, pairs, model.device)
    row |= trainer.train(arguments.seconds, arguments.batch)
    trainer.save(folder)
    return row


def rows_of(model: Model, arguments: argparse.Namespace) -> Iterator[tuple[Table, Row]]:
    folder = arguments.out / f"{model.name.replace('/', '--')}-dflash"
    words = common_words(model.source)
    random.Random(0).shuffle(words)
    composed = compose(words[:NUM_HELD_OUT_WORDS], len(TEMPLATES), random.Random(1))[::2]
    settings = model.settings | {"max_context": CONTEXT, "max_batch": 1, "reuse_cache": False}

    with Generator(model.source, model.device, **settings) as plain:
        invented = invent(plain, 2 * NUM_TIMED_INVENTED, seed=0)[:NUM_TIMED_INVENTED]
        cases = {
            "invented, greedy": (invented, GREEDY),
            "invented, sampled": (invented, SAMPLED),
            "composed, greedy": (composed, GREEDY),
            "quoting, greedy": (PROMPTS["editing"] + PROMPTS["extraction"], GREEDY),
            "open-ended, greedy": (PROMPTS["open"], GREEDY),
        }
        if not arguments.trained:
            unseen = [text for texts, _ in cases.values() for text in texts]
            yield TRAINING, train(model, words[NUM_HELD_OUT_WORDS:], unseen, folder, arguments)

        for num_drafts in BLOCK_SIZE - 1, None:
            speculation = {"speculate": folder, "num_draft_tokens": num_drafts}
            with Generator(model.source, model.device, **settings, **speculation) as fast:
                for name, (texts, options) in cases.items():
                    limit = {"max_new_tokens": arguments.new_tokens}
                    row = compare([plain, fast], chats(texts), options | limit)
                    if num_drafts and row.get("accepted") is not None:
                        row["tokens a step"] = 1 + num_drafts * row["accepted"]
                    yield SPEED, {"drafts": num_drafts or "default", "prompts": name} | row


def main() -> None:
    command = Command(__doc__, ["smollm2"], "a chat model of the Llama family")
    command.add("--prompts", type=int, default=20000, help="to make; each takes 1.7 MB of memory")
    command.add("--new-tokens", type=int, default=160)
    command.add("--seconds", type=float, default=40, help="of training")
    command.add("--batch", type=int, default=64, help="texts in a training step")
    command.add("--trained", action="store_true", help="time the head that an earlier run saved")
    with command.run() as (arguments, report):
        for model in map(command.model, arguments.models):
            for table, row in rows_of(model, arguments):
                report.add(table, {"model": model.name} | row)


if __name__ == "__main__":
    main()

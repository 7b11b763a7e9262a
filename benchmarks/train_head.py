"""Does a trained draft head pay? This trains a small DFlash head on a model's own answers.

The prompts are composed from templates and from words of the model's vocabulary. The head is then
timed on such prompts about words that it has not seen, and on the prompts of speculation.py.
"""

import random
import re
import time
from pathlib import Path

from tokenizers import Tokenizer

from trtgen import Generator

from harness.command import Command
from harness.dflash_training import BLOCK_SIZE, Trainer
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
PASSAGE_CHARACTERS = 320
TRAINING = Table("Training", ("model",))
SPEED = Table("Tokens/s of the answers that do not loop, on unseen prompts", ("model", "prompts"))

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


def own_answers(generator: Generator, words: list[str], count: int, new_tokens: int) -> list[Pair]:
    rng = random.Random(0)
    pairs = []

    def answer(texts: list[str]) -> list[str]:
        prompts = [generator.encode(chat) for chat in chats(texts)]
        results = generator.generate(prompts, max_new_tokens=new_tokens, **GREEDY)
        pairs.extend(zip(prompts, (result.token_ids for result in results), strict=True))
        return [result.text for result in results]

    answers = answer(compose(words, count - count // 5, rng))
    passages = [text[:PASSAGE_CHARACTERS] for text in answers[: count // 5]]
    answer([rng.choice(PASSAGE_TEMPLATES).format(passage=passage) for passage in passages])
    return [pair for pair in pairs if len(pair[1]) > 1 and len(pair[0]) <= 144]


def main() -> None:
    command = Command(__doc__, ["smollm2"], "a chat model of the Llama family")
    command.add("--prompts", type=int, default=5000, help="to train on")
    command.add("--new-tokens", type=int, default=160)
    command.add("--seconds", type=float, default=20, help="of training")
    command.add("--batch", type=int, default=64, help="texts in a training step")
    command.add("--trained", action="store_true", help="time the head that an earlier run saved")
    with command.run() as (arguments, report):
        for model in map(command.model, arguments.models):
            folder = arguments.out / f"{model.name.replace('/', '--')}-dflash"
            words = common_words(model.source)
            random.Random(0).shuffle(words)
            held_out = words[:NUM_HELD_OUT_WORDS]
            seen = words[NUM_HELD_OUT_WORDS:]
            settings = model.settings | {"max_context": CONTEXT, "reuse_cache": False}
            settings["kv_cache_memory"] = 2**32 if model.device == "cuda" else None

            with Generator(model.source, model.device, **settings) as plain:
                if not arguments.trained:
                    started = time.perf_counter()
                    pairs = own_answers(plain, seen, arguments.prompts, arguments.new_tokens)
                    row = {"model": model.name, "tokens": sum(len(pair[1]) for pair in pairs)}
                    row["generating (s)"] = time.perf_counter() - started
                    trainer = Trainer(model.source, pairs, model.device)
                    row |= trainer.train(arguments.seconds, arguments.batch)
                    trainer.save(folder)
                    report.add(TRAINING, row)

                composed = compose(held_out, len(TEMPLATES), random.Random(1))[::2]
                cases = {
                    "composed, greedy": (composed, GREEDY),
                    "composed, sampled": (composed, SAMPLED),
                    "quoting, greedy": (PROMPTS["editing"] + PROMPTS["extraction"], GREEDY),
                    "open-ended, greedy": (PROMPTS["open"], GREEDY),
                }
                num_drafts = BLOCK_SIZE - 1
                settings |= {"speculate": folder, "num_draft_tokens": num_drafts, "max_batch": 1}
                with Generator(model.source, model.device, **settings) as fast:
                    for name, (texts, options) in cases.items():
                        limit = {"max_new_tokens": arguments.new_tokens}
                        row = compare([plain, fast], chats(texts), options | limit)
                        if row.get("accepted") is not None:
                            row["tokens a step"] = 1 + num_drafts * row["accepted"]
                        report.add(SPEED, {"model": model.name, "prompts": name} | row)


if __name__ == "__main__":
    main()

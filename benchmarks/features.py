"""What does each feature cost? Times it through each interface, against the plain path."""

import argparse
import asyncio
import gc
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, redirect_stdout
from functools import partial
from io import StringIO
from itertools import count, product
from pathlib import Path
from unittest.mock import patch

from trtgen import Generator, TrtgenError
from trtgen.cli.generate import generate as generate_command
from trtgen.graph.builder import DTYPES
from trtgen.models.checkpoint import Checkpoint

from harness import Row
from harness.command import Command
from harness.models import GREEDY, Model
from harness.report import Table
from harness.server import ClientPool, serving
from harness.traffic import Traffic, clients, summarize
from harness.worker import Failed
from peers import usual_export
from peers.engines import Trtgen

SAMPLED = {"temperature": 1}
SHIP = {
    "name": {"type": "string", "maxLength": 40},
    "masts": {"type": "integer", "minimum": 0, "maximum": 9},
    "kind": {"enum": ["ferry", "tanker", "yacht"]},
}
RECORD = {"type": "object", "properties": SHIP, "required": [*SHIP], "additionalProperties": False}
OPTIONS: dict[str, Row] = {
    "temperature": SAMPLED,
    "seed": SAMPLED | {"seed": 1},
    "top-k": SAMPLED | {"top_k": 50},
    "top-p": SAMPLED | {"top_p": 0.9},
    "min-p": SAMPLED | {"min_p": 0.05},
    "repetition": {"repetition_penalty": 1.2},
    "frequency": {"presence_penalty": 0.5, "frequency_penalty": 0.5},
    "bias": {"logit_bias": dict.fromkeys(range(200), 1)},
    "logprobs": {"logprobs": 0},
    "top-logprobs": {"logprobs": 20},
    "64-stops": {"stop": [f"<stop {n}>" for n in range(64)]},  # the most that the server takes
    "200-stops": {"stop": [f"<stop {n}>" for n in range(200)]},
    # The list outlasts every answer. Models with random weights have no end token of their own.
    "schema": {
        "json_schema": {"type": "array", "items": RECORD, "minItems": 999},
        "stop_token_ids": [0],
    },
    "bad-words": {"bad_words": ["the ship", "harbour", "sail"]},
}
MASKED = "schema", "bad-words"
READINGS: dict[str, Callable[[Generator, list[int]], object]] = {
    "logits": Generator.logits,
    "scoring": partial(Generator.generate, prompt_logprobs=1, max_new_tokens=0),
}
SCALES = {"10x-prompts": (10, 1), "10x-tokens": (1, 10)}
LOADS: dict[str, Row] = {
    "ngram": {"speculate": "ngram"},
    "int8": {"quantize": "int8"},
    "bfloat16": {"dtype": "bfloat16"},
    "float32": {"dtype": "float32"},
    "export": {"max_context": 128},  # the usual ONNX file, which is only for GPT-2 and its kin
}
PROMPT_TOKENS, LONG_TEXT = 32, 2000
TABLE = Table("The time for each new token", ("model", "interface", "batch", "feature"))

_serial = count()  # so that no prompt comes twice


def _arguments(traffic: Traffic) -> tuple[list[list[int]], Row]:
    options = GREEDY | traffic.options | {"max_new_tokens": traffic.new_tokens[0]}
    return [request.prompt for request in traffic.generate()], options


def through_generate(peer: Trtgen, traffic: Traffic, batch: int) -> None:
    prompts, options = _arguments(traffic)
    peer.generator.generate(prompts, **options)


def through_stream(peer: Trtgen, traffic: Traffic, batch: int) -> None:
    prompts, options = _arguments(traffic)
    with ThreadPoolExecutor(batch) as threads:
        list(threads.map(lambda prompt: list(peer.generator.stream(prompt, **options)), prompts))


def through_asyncio(peer: Trtgen, traffic: Traffic, batch: int) -> None:
    asyncio.run(clients(peer.send, traffic.generate(), batch))


def through_file(peer: Trtgen, traffic: Traffic, batch: int) -> None:
    """The command gets the model that is already loaded, as a load would hide all else."""
    prompts, options = _arguments(traffic)
    reused = patch("trtgen.cli.generate.Generator", return_value=nullcontext(peer.generator))
    with tempfile.TemporaryDirectory() as folder, reused, redirect_stdout(StringIO()):
        (file := Path(folder, "prompts.jsonl")).write_text("\n".join(map(json.dumps, prompts)))
        generate_command("", file=file, jsonl=True, settings={}, options=options, chat_options={})


def through_http(pool: ClientPool, traffic: Traffic, batch: int) -> None:
    if any(outcome.endings != ["length"] for outcome in pool.streams(traffic, batch)):
        raise Failed("The server did not answer it in full.")


IN_PROCESS = {
    "generate": through_generate,
    "stream": through_stream,
    "asyncio": through_asyncio,
    "file": through_file,
}


def least_seconds(run: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return min(times)


def timed(send: Callable[..., None], batch: int, feature: str, given: argparse.Namespace) -> Row:
    prompts, longer = SCALES.get(feature, (1, 1))
    sizes = [PROMPT_TOKENS], [given.new_tokens * longer], OPTIONS.get(feature, {}), batch * prompts
    repeats = 1 if feature in SCALES else given.repeats + (feature == "plain")
    try:
        if feature in MASKED:  # the first use builds the vocabulary's tables
            send(Traffic(str(next(_serial)), [PROMPT_TOKENS], [1], OPTIONS[feature], 1), 1)
        seconds = least_seconds(lambda: send(Traffic(str(next(_serial)), *sizes), batch), repeats)
    except (TrtgenError, Failed) as error:
        return {"error": str(error)}
    return {"us": seconds * 1e6 / (batch * prompts * given.new_tokens * longer)}


def reading_row(generator: Generator, name: str) -> Row:
    """Its plain path is the same text as a prompt."""
    length = min(LONG_TEXT, generator.max_context - 1)
    texts = (request.prompt for request in Traffic(name, [length], [1]).generate())
    plain = least_seconds(lambda: generator.generate(next(texts), max_new_tokens=1), 2)
    seconds = least_seconds(lambda: READINGS[name](generator, next(texts)), 2)
    return {"us": seconds * 1e6 / length, "over plain": seconds / plain}


def beside_schemas(peer: Trtgen) -> Row:
    """The p99 ITL of 24 plain streams beside 8 with a schema, over that beside 8 plain ones."""

    async def p99(options: Row) -> float:
        plain, others = (
            Traffic(f"beside {next(_serial)}", [PROMPT_TOKENS], range(200, 400), own).generate()
            for own in ({}, options)
        )
        ours, _ = await asyncio.gather(
            clients(peer.send, plain, 24, 1), clients(peer.send, others, 8, 1)
        )
        return summarize(ours)["ITL p99"]

    plain, beside = (asyncio.run(p99(options)) for options in ({}, OPTIONS["schema"]))
    return {"us": beside * 1e3, "over plain": beside / plain}


@contextmanager
def loaded(model: Model, load: str, batch: int) -> Iterator[Trtgen]:
    settings = model.settings | LOADS.get(load, {})
    with tempfile.TemporaryDirectory() as scratch:
        if load == "export":
            file = Path(scratch, "usual.onnx")
            usual_export.export(Checkpoint(model.source), DTYPES[model.dtype], file)
            settings = LOADS[load] | {"tokenizer": model.source, "max_batch": batch}
            model = model._replace(source=str(file))
        with (peer := Trtgen(model, settings)).generator:
            gc.collect()
            gc.freeze()  # as a server does, or one run in ten would include a full collection
            yield peer


def run(model: Model, arguments: argparse.Namespace) -> Iterator[tuple[str, int, str, Row]]:
    features = ["plain", *(name for name in arguments.features if name not in READINGS)]
    cases = list(product(arguments.batches, features))
    interfaces = [name for name in IN_PROCESS if name in arguments.interfaces]
    for load in ["plain", *arguments.loads] if interfaces else []:
        with loaded(model, load, max(arguments.batches)) as peer:
            own = cases if load == "plain" else [(batch, load) for batch in arguments.batches]
            for interface, (batch, feature) in product(interfaces, own):
                send = partial(IN_PROCESS[interface], peer)
                yield interface, batch, feature, timed(send, batch, feature, arguments)
            if load == "plain" and "schema" in arguments.features and model.device != "cpu":
                yield "astream", 32, "p99 beside 8 schemas", beside_schemas(peer)
            for name in READINGS:
                if load == "plain" and name in arguments.features:
                    yield name, 1, "a long text", reading_row(peer.generator, name)
    if "http" in arguments.interfaces:
        with serving(model, min(8, max(arguments.batches))) as (_, pool):
            send = partial(through_http, pool)
            for batch, feature in cases:
                if feature != "200-stops":
                    yield "http", batch, feature, timed(send, batch, feature, arguments)


def main() -> None:
    command = Command(__doc__, ["gpt2", "llama-1b"])
    command.choose("--interfaces", [*IN_PROCESS, "http"])
    command.choose("--features", [*OPTIONS, *SCALES, *READINGS])
    command.add("--loads", nargs="+", choices=LOADS, default=[], help="each loads the model again")
    command.add("--batches", nargs="+", type=int, default=[1, 128])
    command.add("--new-tokens", type=int, default=48)
    command.add("--repeats", type=int, default=2, help="the quickest counts")
    with command.run() as (arguments, report):
        for model in map(command.model, arguments.models):
            plain = {}
            for interface, batch, feature, row in run(model, arguments):
                if "us" in row and "over plain" not in row:
                    row["over plain"] = row["us"] / plain.setdefault((interface, batch), row["us"])
                names = {"interface": interface, "batch": batch, "feature": feature}
                report.add(TABLE, {"model": model.name} | names | row)


if __name__ == "__main__":
    main()

"""What does each feature cost? Times it through each interface, against the plain path."""

import argparse
import asyncio
import gc
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count, product
from pathlib import Path

from trtgen import Generator, TrtgenError
from trtgen.graph.builder import DTYPES
from trtgen.models.checkpoint import Checkpoint

from harness import Row
from harness.command import Command
from harness.interfaces import IN_PROCESS, through_http
from harness.models import Model
from harness.report import Table
from harness.server import serving
from harness.traffic import Traffic, closed_loop, summarize
from harness.worker import Failed
from peers import usual_export
from peers.async_trtgen import AsyncTrtgen

SAMPLED = {"temperature": 1}
SHIP = {
    "name": {"type": "string", "maxLength": 40},
    "masts": {"type": "integer", "minimum": 0, "maximum": 9},
    "kind": {"enum": ["ferry", "tanker", "yacht"]},
}
RECORD = {"type": "object", "properties": SHIP, "required": [*SHIP], "additionalProperties": False}
# Each of these features is a set of options for a request.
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
    # The server takes at most 64 stop strings.
    "64-stops": {"stop": [f"<stop {n}>" for n in range(64)]},
    "200-stops": {"stop": [f"<stop {n}>" for n in range(200)]},
    # The list outlasts every answer. Models with random weights have no end token of their own.
    "schema": {
        "json_schema": {"type": "array", "items": RECORD, "minItems": 999},
        "stop_token_ids": [0],
    },
    "bad-words": {"bad_words": ["the ship", "harbour", "sail"]},
}
MASKED = ("schema", "bad-words")
# These multiply the number of prompts, and the length of each answer.
SCALES = {"10x-prompts": (10, 1), "10x-tokens": (1, 10)}
# These read a long text, and generate nothing.
READINGS: dict[str, Callable[[Generator, list[int]], object]] = {
    "logits": Generator.logits,
    "scoring": partial(Generator.generate, prompt_logprobs=1, max_new_tokens=0),
}
# These are settings of a load.
LOADS: dict[str, Row] = {
    "ngram": {"speculate": "ngram"},
    "int8": {"quantize": "int8"},
    "bfloat16": {"dtype": "bfloat16"},
    "float32": {"dtype": "float32"},
    "export": {"max_context": 128},  # This runs an ONNX file, of GPT-2 or GPTBigCode only.
}
PROMPT_LENGTH = 32
LONG_TEXT_LENGTH = 2000
MAX_CLIENT_PROCESSES = 8
TABLE = Table("The time for each new token", keys=("model", "interface", "batch", "feature"))

SendBatch = Callable[[Traffic, int], None]

_traffic_names = map(str, count())  # With a new name each time, no prompt is ever cached.


def least_seconds(run: Callable[[], object], num_repeats: int) -> float:
    times = []
    for _ in range(num_repeats):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return min(times)


def time_feature(
    send: SendBatch, interface: str, batch_size: int, feature: str, arguments: argparse.Namespace
) -> Row:
    names = {"interface": interface, "batch": batch_size, "feature": feature}
    options = OPTIONS.get(feature, {})
    prompts_factor, length_factor = SCALES.get(feature, (1, 1))
    num_prompts = batch_size * prompts_factor
    answer_length = arguments.new_tokens * length_factor
    num_repeats = 1 if feature in SCALES else arguments.repeats
    if feature == "plain":  # It comes first, so it also warms the interface up.
        num_repeats += 1

    def send_new(num_requests: int, length: int, num_clients: int) -> None:
        traffic = Traffic(next(_traffic_names), [PROMPT_LENGTH], [length], options, num_requests)
        send(traffic, num_clients)

    try:
        if feature in MASKED:  # The first use builds the vocabulary's tables.
            send_new(num_requests=1, length=1, num_clients=1)
        seconds = least_seconds(
            lambda: send_new(num_prompts, answer_length, batch_size), num_repeats
        )
    except (TrtgenError, Failed) as error:
        return names | {"error": str(error)}
    return names | {"us": seconds * 1e6 / (num_prompts * answer_length)}


def time_reading(generator: Generator, name: str) -> Row:
    """Compare the reading of a long text with running the same length as a prompt."""
    length = min(LONG_TEXT_LENGTH, generator.max_context - 1)
    texts = (request.prompt for request in Traffic(name, [length], [1]).requests())
    plain = least_seconds(lambda: generator.generate(next(texts), max_new_tokens=1), 2)
    seconds = least_seconds(lambda: READINGS[name](generator, next(texts)), 2)
    names = {"interface": name, "batch": 1, "feature": "a long text"}
    return names | {"us": seconds * 1e6 / length, "over plain": seconds / plain}


def time_beside_schemas(peer: AsyncTrtgen) -> Row:
    """Compare the p99 gap of 24 plain streams beside 8 with a schema, and beside 8 plain ones."""

    async def streams(num_clients: int, options: Row) -> Row:
        traffic = Traffic(next(_traffic_names), [PROMPT_LENGTH], range(200, 400), options)
        return summarize(await closed_loop(peer.send, traffic.requests(), num_clients, seconds=1))

    async def p99_beside(options: Row) -> float:
        watched, _ = await asyncio.gather(streams(24, {}), streams(8, options))
        return watched["ITL p99"]

    plain = asyncio.run(p99_beside({}))
    beside_schemas = asyncio.run(p99_beside(OPTIONS["schema"]))
    names = {"interface": "astream", "batch": 32, "feature": "p99 beside 8 schemas"}
    return names | {"us": beside_schemas * 1e3, "over plain": beside_schemas / plain}


@contextmanager
def loaded(model: Model, load: str, max_batch: int) -> Iterator[AsyncTrtgen]:
    settings = model.settings | LOADS.get(load, {})
    with tempfile.TemporaryDirectory() as folder:
        if load == "export":
            path = Path(folder, "usual.onnx")
            usual_export.export(Checkpoint(model.source), DTYPES[model.dtype], path)
            settings = LOADS[load] | {"tokenizer": model.source, "max_batch": max_batch}
            model = model._replace(source=str(path))
        peer = AsyncTrtgen(model, settings)
        with peer.generator:
            gc.collect()
            gc.freeze()  # Otherwise one run in ten would include a full collection.
            yield peer


def rows_in_process(
    model: Model, features: list[str], arguments: argparse.Namespace
) -> Iterator[Row]:
    interfaces = [name for name in IN_PROCESS if name in arguments.interfaces]
    if not interfaces:
        return

    def time_all(peer: AsyncTrtgen, names: list[str]) -> Iterator[Row]:
        for interface, batch_size, feature in product(interfaces, arguments.batches, names):
            send = partial(IN_PROCESS[interface], peer)
            yield time_feature(send, interface, batch_size, feature, arguments)

    with loaded(model, "plain", max(arguments.batches)) as peer:
        yield from time_all(peer, features)
        if "schema" in features and model.device != "cpu":
            yield time_beside_schemas(peer)
        for name in READINGS:
            if name in arguments.features:
                yield time_reading(peer.generator, name)
    for load in arguments.loads:
        with loaded(model, load, max(arguments.batches)) as peer:
            yield from time_all(peer, [load])


def rows_over_http(
    model: Model, features: list[str], arguments: argparse.Namespace
) -> Iterator[Row]:
    if "http" not in arguments.interfaces:
        return
    with serving(model, min(MAX_CLIENT_PROCESSES, max(arguments.batches))) as (_, pool):
        send = partial(through_http, pool)
        for batch_size, feature in product(arguments.batches, features):
            if feature != "200-stops":
                yield time_feature(send, "http", batch_size, feature, arguments)


def rows_of(model: Model, arguments: argparse.Namespace) -> Iterator[Row]:
    """Yield each feature's time, also over the plain path of the same interface and batch."""
    features = ["plain", *(name for name in arguments.features if name not in READINGS)]
    plain_times = {}
    for rows in (rows_in_process, rows_over_http):
        for row in rows(model, features, arguments):
            if "us" in row and "over plain" not in row:
                plain = plain_times.setdefault((row["interface"], row["batch"]), row["us"])
                row["over plain"] = row["us"] / plain
            yield {"model": model.name} | row


def main() -> None:
    command = Command(__doc__, ["gpt2", "llama-1b"])
    command.add_choices("--interfaces", [*IN_PROCESS, "http"])
    command.add_choices("--features", [*OPTIONS, *SCALES, *READINGS])
    command.add("--loads", nargs="+", choices=LOADS, default=[], help="each loads the model again")
    command.add("--batches", nargs="+", type=int, default=[1, 128])
    command.add("--new-tokens", type=int, default=48)
    command.add("--repeats", type=int, default=2, help="the quickest counts")
    with command.run() as (arguments, report):
        for name in arguments.models:
            for row in rows_of(command.model(name), arguments):
                report.add(TABLE, row)


if __name__ == "__main__":
    main()

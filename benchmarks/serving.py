"""How steady are many streams at once? Sends seeded traffic, in process and over HTTP."""

import argparse
import asyncio
import gc
import json
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from itertools import islice, takewhile
from pathlib import Path

import aiohttp
import psutil

from trtgen import Generator, TrtgenError, build
from trtgen.models.checkpoint import Checkpoint

from machine import MIB, describe_machine, gpu_mib
from models import WORK, find_model
from tables import Row, heading, table
from traffic import Ask, Send, asks, clients, in_process, over_http, poisson, summarize

MIXED_PROMPTS, MIXED_ANSWERS = (16, 16, 64, 64, 128, 256, 512, 896), range(32, 129)
LONG_PROMPT, LONG_PROMPTS_A_SECOND = 1000, 10
SOAK_PARTS = 5

TRAFFIC_COLUMNS = {
    "requests": ("requests", "d"),
    "refused": ("refused", "d"),
    "tokens/s": ("tokens_per_s", ",.0f"),
    "first token p50": ("first_p50", ".1f"),
    "first token p99": ("first_p99", ".1f"),
    "gap p50": ("p50", ".3f"),
    "gap p99": ("p99", ".3f"),
    "gap p99.9": ("p999", ".3f"),
    "p99 / p50": ("ratio", ".2f"),
}
SOAK_COLUMNS = {name: (name, "d") for name in ("length", "cancelled", "refused", "other")}
SOAK_COLUMNS |= {"by the server's count": ("counted", ".0f"), "still open": ("open", ".0f")}
SOAK_COLUMNS |= {"host (MiB)": ("host_mib", ".1f"), "GPU (MiB)": ("gpu_mib", "d")}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--models", nargs="+", default=["gpt2", "llama-1b"], help="the first also gets the soak")
    add("--rates", nargs="+", type=float, default=[20, 100, 300], help="requests a second")
    add("--seconds", type=float, default=3, help="of arrivals, for each row")
    add("--max-batch", type=int, default=32, help="half as many streams meet the long prompts")
    add("--soak", type=int, default=20_000, help="requests")
    add("--device", choices=["cuda", "cpu"], default="cuda", help=" ")
    add("--engines", type=Path, default=WORK / "serving", help="where its engines are kept")
    add("--json", type=Path, default=WORK / "serving.json", help="all figures")
    return parser.parse_args()


def for_seconds(seconds: float, source: Iterator[Ask]) -> Iterator[Ask]:
    end = time.perf_counter() + seconds
    return takewhile(lambda _: time.perf_counter() < end, source)


async def rows_of(send: Send, arguments: argparse.Namespace) -> AsyncIterator[Row]:
    seconds, batch = arguments.seconds, arguments.max_batch
    usual, mixed = asks(0, [128], [128]), asks(1, MIXED_PROMPTS, MIXED_ANSWERS)
    await clients(send, islice(usual, batch), batch)  # to warm up
    for count in (1, batch):
        outcomes = await clients(send, for_seconds(seconds, usual), count)
        yield {"traffic": f"{count} at a time"} | summarize(outcomes)
    for rate in arguments.rates:
        yield {"traffic": f"{rate:g} a second"} | summarize(
            await poisson(send, mixed, rate, seconds)
        )

    streams = clients(send, for_seconds(seconds, asks(2, [128], range(128, 769))), batch // 2)
    arrivals = poisson(send, asks(3, [LONG_PROMPT], [16]), LONG_PROMPTS_A_SECOND, seconds)
    streamed, arrived = await asyncio.gather(streams, arrivals)
    yield {"traffic": f"{batch // 2} streams, while"} | summarize(streamed)
    yield {"traffic": "long prompts arrive"} | summarize(arrived)


def fixed_batch(generator: Generator, seconds: float) -> Row:
    """The same requests as one `generate` after another, each a full batch."""
    source, tokens, started = asks(99, [128], [128]), 0, time.perf_counter()
    while not tokens or time.perf_counter() - started < seconds:
        prompts = [ask.prompt for ask in islice(source, generator.max_batch)]
        results = generator.generate(prompts, max_new_tokens=128, temperature=0, ignore_eos=True)
        tokens += sum(len(result.token_ids) for result in results)
    return {"traffic": "fixed batches", "tokens_per_s": tokens / (time.perf_counter() - started)}


@asynccontextmanager
async def server(engine: Path, device: str) -> AsyncIterator[tuple[aiohttp.ClientSession, int]]:
    command = sys.executable, "-m", "trtgen", "serve", engine, "--name", "model", "--port", "0"
    with subprocess.Popen(
        [*command, "--device", device], stderr=subprocess.PIPE, text=True
    ) as child:
        try:
            said = ""
            while not (url := re.search(r"http://127\S+", said)):
                if not (line := child.stderr.readline()):
                    raise TrtgenError(f"The server did not start. {said}")
                said += line
            async with aiohttp.ClientSession(
                url[0], connector=aiohttp.TCPConnector(limit=0)
            ) as session:
                yield session, child.pid
        finally:
            child.kill()


async def soak(
    session: aiohttp.ClientSession, pid: int, arguments: argparse.Namespace
) -> AsyncIterator[Row]:
    """Of each twenty requests one is invalid and one leaves. A fifth sample."""

    def varied(index: int, ask: Ask) -> Ask:
        leaves_after, top_p = {0: (2, 1), 1: (None, 2)}.get(
            index % 20, (None, 1 if index % 4 else 0.9)
        )
        return ask._replace(leaves_after=leaves_after, top_p=top_p)

    async def metric(name: str) -> float:
        async with session.get("/metrics") as response:
            return sum(
                map(float, re.findall(rf"(?m)^trtgen_{name}\S* (\S+)", await response.text()))
            )

    source = (varied(*each) for each in enumerate(asks(7, (4, 16, 16, 64, 200), range(3, 17))))
    endings, before, sent = Counter(), await metric("requests_total"), 0
    for _ in range(SOAK_PARTS):
        part = islice(source, arguments.soak // SOAK_PARTS)
        outcomes = await clients(over_http(session), part, 2 * arguments.max_batch)
        endings.update(o.endings[0] if len(o.endings) == 1 else "other" for o in outcomes)
        sent += len(outcomes)
        await asyncio.sleep(0.2)  # for the server to see the last client leave
        row = {"requests": sent, "other": 0, **endings, "open": await metric("open_choices")}
        row["counted"] = await metric("requests_total") - before
        yield row | {
            "host_mib": psutil.Process(pid).memory_info().rss / MIB,
            "gpu_mib": gpu_mib(pid),
        }


async def run(name: str, arguments: argparse.Namespace, results: Row) -> None:
    def keep(kind: str, path: str, row: Row) -> None:
        results[kind].append({"model": model.name, "path": path} | row)
        arguments.json.write_text(json.dumps(results))  # an interrupted run keeps its rows

    model = find_model(name, "float16")
    context = min(Checkpoint(model.source).spec.max_positions, 2048)
    limits = {"max_context": context, "max_batch": arguments.max_batch}
    engine = build(model.source, arguments.engines / model.name, dtype=model.dtype, **limits)
    with Generator(engine, arguments.device) as generator:
        gc.freeze()  # as the server does
        keep("traffic", "in process", fixed_batch(generator, arguments.seconds))
        async for row in rows_of(in_process(generator), arguments):
            keep("traffic", "in process", row)
    async with server(engine, arguments.device) as (session, pid):
        async for row in rows_of(over_http(session), arguments):
            keep("traffic", "HTTP", row)
        if name == arguments.models[0]:
            async for row in soak(session, pid, arguments):
                keep("soak", "HTTP", row)


def main() -> None:
    arguments = parse_arguments()
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    results = {"machine": describe_machine(arguments.device), "traffic": [], "soak": []}
    for name in arguments.models:
        asyncio.run(run(name, arguments, results))
    traffic = table(("model", "path", "traffic"), TRAFFIC_COLUMNS, results["traffic"])
    soaked = table(("requests",), SOAK_COLUMNS, results["soak"])
    print(heading(results["machine"]), "", "Times in ms:", "", *traffic, "", *soaked, sep="\n")


if __name__ == "__main__":
    try:
        main()
    except TrtgenError as error:
        sys.exit(f"Error: {error}")

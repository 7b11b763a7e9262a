"""The interfaces through which a program can send trtgen a batch of requests."""

import asyncio
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import patch

from trtgen.cli.generate import generate as generate_command

from harness import Row
from harness.http_clients import ClientPool
from harness.models import GREEDY
from harness.traffic import Traffic, closed_loop
from harness.worker import Failed
from peers.async_trtgen import AsyncTrtgen


def through_generate(peer: AsyncTrtgen, traffic: Traffic, batch_size: int) -> None:
    peer.generator.generate(_prompts(traffic), **_options(traffic))


def through_stream(peer: AsyncTrtgen, traffic: Traffic, batch_size: int) -> None:
    options = _options(traffic)

    def read_stream(prompt: list[int]) -> None:
        list(peer.generator.stream(prompt, **options))

    with ThreadPoolExecutor(batch_size) as threads:
        list(threads.map(read_stream, _prompts(traffic)))


def through_asyncio(peer: AsyncTrtgen, traffic: Traffic, batch_size: int) -> None:
    asyncio.run(closed_loop(peer.send, traffic.requests(), batch_size))


def through_file(peer: AsyncTrtgen, traffic: Traffic, batch_size: int) -> None:
    """Run `trtgen generate --file` on the model that is loaded, as a load would hide all else."""
    with (
        tempfile.TemporaryDirectory() as folder,
        patch("trtgen.Generator", return_value=nullcontext(peer.generator)),
        redirect_stdout(StringIO()),
    ):
        path = Path(folder, "prompts.jsonl")
        path.write_text("\n".join(map(json.dumps, _prompts(traffic))))
        generate_command(
            "",
            file=path,
            jsonl=True,
            settings={},
            sampling_options=_options(traffic),
            chat_options={},
        )


def through_http(pool: ClientPool, traffic: Traffic, batch_size: int) -> None:
    if any(outcome.endings != ["length"] for outcome in pool.closed_loop(traffic, batch_size)):
        raise Failed("The server did not answer it in full.")


IN_PROCESS = {
    "generate": through_generate,
    "stream": through_stream,
    "asyncio": through_asyncio,
    "file": through_file,
}


def _prompts(traffic: Traffic) -> list[list[int]]:
    return [request.prompt for request in traffic.requests()]


def _options(traffic: Traffic) -> Row:
    (answer_length,) = traffic.answer_lengths
    return GREEDY | traffic.options | {"max_new_tokens": answer_length}

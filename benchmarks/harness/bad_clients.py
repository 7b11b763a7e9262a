"""Clients that burden a server, by accident or by their size. Each is bounded in count and time."""

import asyncio
import io
import json
import socket
import time
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import islice

import aiohttp

from harness import Row
from harness.models import random_prompt
from harness.server import Clients, body_of
from harness.traffic import Request, Traffic, clients

BODY_BYTES = 2**21 - 4096  # just within the server's limit
MOST_REQUESTS = 40  # for each client
HEAD_START = 0.1  # the share of the time in which the well-behaved streams get going
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HEAD = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"


def _request(new_tokens: int = 1, **options: object) -> Row:
    return body_of(Request(random_prompt(16), new_tokens, {"stream": False} | options))


def _unread_stream(room: int) -> bytes:
    body = json.dumps(_request(min(room, 30_000), stream=True, logprobs=20))
    return f"{HEAD}Content-Length: {len(body)}\r\n\r\n{body}".encode()


# How many clients there are, and what each sends before it falls silent. `room` is in tokens.
SILENT = {
    "not-reading": (3, _unread_stream),
    "unfinished-headers": (200, lambda room: HEAD.encode()),
}
# How many clients there are, and what each posts again and again.
POSTING = {
    "invalid-body": (
        1,
        COMPLETIONS,
        lambda room: _request(logit_bias={f"k{n:06}": "x" for n in range(BODY_BYTES // 16)}),
    ),
    "large-answer": (1, COMPLETIONS, lambda room: _request(min(room, 512), n=8, logprobs=20)),
    "oversized-prompt": (4, COMPLETIONS, lambda room: _request(prompt="a b " * (BODY_BYTES // 4))),
    # Only the models with random weights have a template that loops on this.
    "looping-template": (
        2,
        CHAT,
        lambda room: {"model": "model", "messages": [{"role": "user", "content": "loop"}]},
    ),
}
KINDS = [*SILENT, *POSTING]


class BadClients(Clients):
    def prepare(self, kind: str, positions: int) -> None:
        self.kind = kind
        self.count, *self.route, make = (SILENT | POSTING)[kind]
        made = make(positions - 16)
        self.payload = made if kind in SILENT else json.dumps(made).encode()

    def burden(self, seconds: float) -> str:
        """Returns how the server answered them."""
        time.sleep(seconds * HEAD_START)
        seconds *= 1 - HEAD_START
        answers = self.run((self._silent if self.kind in SILENT else self._posting)(seconds))
        return ", ".join(f"{answer} x{count}" for answer, count in Counter(answers).items())

    def soak(self, name: str, count: int, streams: int) -> Counter[str]:
        """Of each twenty requests one is invalid, one leaves and four sample. Counts endings."""

        def varied(index: int, request: Request) -> Request:
            top_p = 2 if index % 20 == 1 else 1 if index % 4 else 0.9
            options = {"temperature": float(top_p != 1), "top_p": top_p}
            return request._replace(options=options, leaves_after=None if index % 20 else 2)

        requests = islice(Traffic(name, (4, 16, 16, 64, 200), range(3, 17)).generate(), count)
        source = (varied(*each) for each in enumerate(requests))
        outcomes = self.run(clients(self.send, source, streams))
        return Counter(o.endings[0] if len(o.endings) == 1 else "other" for o in outcomes)

    def metrics(self) -> str:
        async def get() -> str:
            await asyncio.sleep(0.2)  # for the server to see the last client leave
            async with self.session.get("/metrics") as response:
                return await response.text()

        return self.run(get())

    async def _silent(self, seconds: float) -> list[str]:
        with ExitStack() as stack:
            for _ in range(self.count):
                connection = stack.enter_context(socket.socket())
                connection.settimeout(5)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
                connection.connect(("127.0.0.1", self.port))
                with suppress(ConnectionError):  # the server may turn it away
                    connection.sendall(self.payload)
            await asyncio.sleep(seconds)
        return ["unread"] * self.count

    async def _posting(self, seconds: float) -> list[str]:
        answers, headers = [], {"Content-Type": "application/json"}

        async def client() -> None:
            for _ in range(MOST_REQUESTS):
                answers.append("unanswered")
                index, body = len(answers) - 1, io.BytesIO(self.payload)
                with suppress(aiohttp.ClientError):
                    async with self.session.post(*self.route, data=body, headers=headers) as reply:
                        await reply.read()
                        answers[index] = str(reply.status)
                await asyncio.sleep(seconds / MOST_REQUESTS)

        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.gather(*(client() for _ in range(self.count)))
        return answers

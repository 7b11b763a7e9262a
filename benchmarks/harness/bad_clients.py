"""Clients that burden a server, by accident or by their size. Each is bounded in count and time."""

import asyncio
import io
import json
import socket
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

import aiohttp

from harness import Row
from harness.http_clients import COMPLETIONS, Clients, request_body
from harness.models import random_prompt
from harness.traffic import Outcome, Request, Traffic, closed_loop

PROMPT_LENGTH = 16
BODY_BYTES = 2**21 - 4096  # This is just within the server's limit.
MAX_REQUESTS_PER_CLIENT = 40
HEAD_START = 0.1  # The good streams get going in this share of the time.
HEADERS = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"


class Kind(NamedTuple):
    num_clients: int
    make_payload: Callable[[int], str]  # It is given the longest answer that fits the model.
    # The clients post their payload here, again and again. Without a path, the payload is raw HTTP,
    # which each client sends once before it falls silent.
    path: str | None = None


def _body(answer_length: int = 1, **options: object) -> str:
    request = Request(random_prompt(PROMPT_LENGTH), answer_length, {"stream": False} | options)
    return json.dumps(request_body(request))


def _unread_stream(longest_answer: int) -> str:
    body = _body(min(longest_answer, 30_000), stream=True, logprobs=20)
    return f"{HEADERS}Content-Length: {len(body)}\r\n\r\n{body}"


def _invalid_body(_: int) -> str:
    return _body(logit_bias={f"k{index:06}": "x" for index in range(BODY_BYTES // 16)})


def _large_answer(longest_answer: int) -> str:
    return _body(min(longest_answer, 512), n=8, logprobs=20)


def _oversized_prompt(_: int) -> str:
    return _body(prompt="a b " * (BODY_BYTES // 4))


def _looping_chat(_: int) -> str:
    """Return a chat request that keeps a template busy.

    The chat template of the models with random weights loops on this message.
    """
    return json.dumps({"model": "model", "messages": [{"role": "user", "content": "loop"}]})


KINDS = {
    "not-reading": Kind(3, _unread_stream),
    "unfinished-headers": Kind(200, lambda _: HEADERS),
    "invalid-body": Kind(1, _invalid_body, COMPLETIONS),
    "large-answer": Kind(1, _large_answer, COMPLETIONS),
    "oversized-prompt": Kind(4, _oversized_prompt, COMPLETIONS),
    "looping-template": Kind(2, _looping_chat, "/v1/chat/completions"),
}


class BadClients(Clients):
    def prepare(self, name: str, max_positions: int) -> None:
        """Make the payload of one of the `KINDS` ahead of the timed part."""
        self._kind = KINDS[name]
        self._payload = self._kind.make_payload(max_positions - PROMPT_LENGTH).encode()

    def burden(self, seconds: float) -> str:
        """Run the prepared clients, and return how the server answered them."""
        time.sleep(seconds * HEAD_START)
        behave = self._keep_posting if self._kind.path else self._fall_silent
        answers = self.run(behave(seconds * (1 - HEAD_START)))
        return ", ".join(f"{answer} x{count}" for answer, count in Counter(answers).items())

    def soak(self, name: str, num_requests: int, num_clients: int) -> Counter[str]:
        """Send many short requests of several kinds, and count how they end."""
        traffic = Traffic(name, (4, 16, 16, 64, 200), range(3, 17), num_requests=num_requests)
        requests = (_vary(request, index) for index, request in enumerate(traffic.requests()))
        return Counter(map(_ending, self.run(closed_loop(self.send, requests, num_clients))))

    def metrics(self) -> str:
        async def get() -> str:
            await asyncio.sleep(0.2)  # The server must have seen the last client leave.
            async with self.session.get("/metrics") as response:
                return await response.text()

        return self.run(get())

    async def _fall_silent(self, seconds: float) -> list[str]:
        with ExitStack() as connections:
            for _ in range(self._kind.num_clients):
                connection = connections.enter_context(socket.socket())
                connection.settimeout(5)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
                connection.connect(("127.0.0.1", self.port))
                with suppress(ConnectionError):  # The server may turn the client away.
                    connection.sendall(self._payload)
            await asyncio.sleep(seconds)
        return ["unread"] * self._kind.num_clients

    async def _keep_posting(self, seconds: float) -> list[str]:
        answers = []

        async def client() -> None:
            for _ in range(MAX_REQUESTS_PER_CLIENT):
                index = len(answers)
                answers.append("unanswered")
                with suppress(aiohttp.ClientError):
                    answers[index] = str(await self._post())
                await asyncio.sleep(seconds / MAX_REQUESTS_PER_CLIENT)

        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.gather(*(client() for _ in range(self._kind.num_clients)))
        return answers

    async def _post(self) -> int:
        body = io.BytesIO(self._payload)
        headers = {"Content-Type": "application/json"}
        async with self.session.post(self._kind.path, data=body, headers=headers) as response:
            await response.read()
            return response.status


def _vary(request: Request, index: int) -> Request:
    """Give a request the options and the behaviour that its number calls for.

    Of each twenty requests, one is invalid and five sample. One of those five leaves early.
    """
    options: Row = {}
    if index % 20 == 1:
        options = {"temperature": 1, "top_p": 2}
    elif index % 4 == 0:
        options = {"temperature": 1, "top_p": 0.9}
    return request._replace(options=options, leaves_after=2 if index % 20 == 0 else None)


def _ending(outcome: Outcome) -> str:
    return outcome.endings[0] if len(outcome.endings) == 1 else "other"

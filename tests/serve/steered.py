"""The real command, with limits that a test sets and a model that it steers through files."""

import gc
import json
import os
import socket
import time
from pathlib import Path
from tempfile import NamedTemporaryFile

from msgspec.structs import replace

import trtgen.cli
from trtgen import DeviceError
from trtgen.core.loop import Loop
from trtgen.sampling_params import SamplingParams
from trtgen.serve import limits
from trtgen.serve.processes import model_process

FOLDER = Path(os.environ["STEERED_FOLDER"])


def steer_steps():
    """No step runs while the file `hold` exists, and all fail once `fail` does.

    While `litter` exists, each step keeps enough objects to bring on a full collection.
    """
    wait_for_a_step = Loop.wait_for_a_step
    litter = []
    loops = []

    def steered(loop):
        loops[:] = [loop]
        if (FOLDER / "fail").exists():
            raise DeviceError("It fell off the bus.")
        if (FOLDER / "litter").exists():
            litter.append([[] for _ in range(20_000)])
        time.sleep(0.001)
        if not (FOLDER / "hold").exists():
            wait_for_a_step(loop)

    def note_collection(phase, details):
        if details["generation"] == 2 and litter:
            (FOLDER / ("collected-busy" if loops[0].num_requests else "collected-idle")).touch()

    Loop.wait_for_a_step = steered
    gc.callbacks.append(note_collection)


def steer_answers():
    """While the file `answers` lists any, a request runs as usual but gets the first as its tokens.

    The file `prompt` then has that request's prompt.
    """
    add_request = Loop.add_request
    answers_file = FOLDER / "answers"

    def steered(loop, request, receiver, guide=None, adapter=None):
        answers = json.loads(answers_file.read_text()) if answers_file.exists() else []
        if not answers:
            return add_request(loop, request, receiver, guide, adapter)
        answers_file.write_text(json.dumps(answers[1:]))
        (FOLDER / "prompt").write_text(json.dumps(request.prompt))
        tokens = answers[0][: request.params.max_new_tokens]

        def receive(output):
            for index, sample in enumerate(output.samples, output.start):
                sample.token = tokens[index]
            if output.ending and tokens == answers[0]:
                output.ending = "stop"
            receiver(output)

        kept = {name: getattr(request.params, name) for name in ("cache_salt", "logprobs")}
        params = SamplingParams(max_new_tokens=len(tokens), **kept)
        return add_request(loop, replace(request, params=params), receive)

    Loop.add_request = steered


def run_model_process(*channel):
    (FOLDER / "pid").write_text(str(os.getpid()))
    steer_steps()
    steer_answers()
    model_process.main(*channel)


def main():
    from trtgen.serve import uvicorn_server
    from trtgen.serve.processes.worker_pool import WorkerPool

    add_worker = WorkerPool._add_worker
    listen = uvicorn_server.listen

    async def add_worker_visibly(pool):
        with NamedTemporaryFile(prefix="starting-", dir=FOLDER):
            return await add_worker(pool)

    def listen_with_small_buffers(*address):
        listener = listen(*address)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**14)
        return listener

    for name, value in json.loads(os.environ["STEERED_LIMITS"]).items():
        assert hasattr(limits, name)
        setattr(limits, name, value)
    uvicorn_server.listen = listen_with_small_buffers
    WorkerPool._add_worker = add_worker_visibly
    model_process.main = run_model_process
    trtgen.cli.main()

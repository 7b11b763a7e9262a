"""The real command, with limits that a test sets and a loop that it steers through files."""

import gc
import json
import os
import socket
import time
from pathlib import Path
from tempfile import NamedTemporaryFile

import trtgen.cli
from trtgen import DeviceError
from trtgen.core.loop import Loop
from trtgen.serve import loop_process, settings

FOLDER = Path(os.environ["STEERED_FOLDER"])


def run_loop(*channel):
    """No step runs while `hold` exists, and all fail once `fail` does.

    While `litter` exists, each step keeps enough objects to bring on a full collection.
    """
    step, litter, loops = Loop.wait_for_a_step, [], []

    def steered(self):
        loops[:] = [self]
        if (FOLDER / "fail").exists():
            raise DeviceError("It fell off the bus.")
        if (FOLDER / "litter").exists():
            litter.append([[] for _ in range(20_000)])
        time.sleep(0.001)
        if not (FOLDER / "hold").exists():
            step(self)

    def note(phase, details):
        if details["generation"] == 2 and litter:
            (FOLDER / ("collected-busy" if loops[0].load else "collected-idle")).touch()

    (FOLDER / "loop").write_text(str(os.getpid()))
    Loop.wait_for_a_step = steered
    gc.callbacks.append(note)
    loop_process.main(*channel)


def main():
    from trtgen.serve import server
    from trtgen.serve.workers import Workers

    async def add_visibly(self):
        with NamedTemporaryFile(prefix="starting-", dir=FOLDER):
            await add(self)

    def reserve_with_small_buffers(*address):
        listener = reserve(*address)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**14)
        return listener

    for name, value in json.loads(os.environ["STEERED_LIMITS"]).items():
        assert hasattr(settings, name)
        setattr(settings, name, value)
    reserve, server.reserve = server.reserve, reserve_with_small_buffers
    add, Workers._add = Workers._add, add_visibly
    loop_process.main = run_loop
    trtgen.cli.main()

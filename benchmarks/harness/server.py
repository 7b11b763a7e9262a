"""`trtgen serve` in a child process, on loopback."""

import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from harness.http_clients import ClientPool, client_pool
from harness.models import Model
from harness.processes import Python, kill_tree
from harness.worker import Failed

START_SECONDS = 900


class Server:
    def __init__(
        self, model: Model, flags: Sequence[str] = (), python: Python | None = None
    ) -> None:
        command = ["-m", "trtgen", "serve", model.source, f"--device={model.device}"]
        for name, value in model.settings.items():
            command.append(f"--{name.replace('_', '-')}={value}")
        command += [*flags, "--name=model", "--host=127.0.0.1", "--port=0"]
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (`close` closes it.)
        self.process = (python or Python()).start(*command, stdout=self._log, stderr=self._log)

    def wait_for_port(self, timeout: float = START_SECONDS) -> int:
        """Wait until the server prints its address, and return the port that it chose."""
        deadline = time.monotonic() + timeout
        while True:
            log = Path(self._log.name).read_text(errors="replace")
            if address := re.search(r"127\.0\.0\.1:([1-9]\d*)\D", log):
                return int(address[1])
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise Failed(f"The server did not start. {log[-2000:]}")
            time.sleep(0.05)

    def close(self) -> None:
        kill_tree(self.process)
        self._log.close()


@contextmanager
def serving(
    model: Model,
    num_client_processes: int,
    flags: Sequence[str] = (),
    python: Python | None = None,
) -> Iterator[tuple[Server, ClientPool]]:
    """Yield a running server and its clients, both warmed up."""
    with (
        closing(Server(model, flags, python)) as server,
        client_pool(server.wait_for_port(), num_client_processes) as pool,
    ):
        yield server, pool

"""How long does a start take? A new process goes from a checkpoint to its first token."""

import tempfile
import time

from trtgen.engine.locations import default_folder

from harness import Row, peer_process
from harness.command import Command
from harness.memory import HostPeak
from harness.models import Model
from harness.processes import Python
from harness.report import Report, Table
from harness.worker import Failed, Worker

# These environment variables name the caches, which are empty at a first start.
COMPILER_CACHES = ["TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR"]
MODEL_CACHES = ["TRTGEN_ENGINES", "VLLM_CACHE_ROOT"]
TABLE = Table(
    "Starts with default settings",
    keys=("model", "start", "peer"),
    compared=("seconds", "host MiB"),
)


def time_start(peer: str, python: Python, model: Model, settings: Row) -> Row:
    """Return the time, and the peak memory of the process and its children together."""
    started = time.perf_counter()
    with (
        Worker(peer_process.FACTORY, peer, model, settings, python=python) as worker,
        HostPeak(worker.process.pid) as peak,
    ):
        try:
            worker.wait()
        except Failed as error:
            return {"error": str(error)}
        seconds = time.perf_counter() - started
    return {"seconds": seconds, "host MiB": peak.mib}


def time_model(command: Command, model: Model, report: Report) -> None:
    arguments = command.arguments
    needs_dtype = arguments.dtype or model.dtype == "bfloat16"
    settings = {"trtgen": model.settings if needs_dtype else {}, "vllm": arguments.vllm_settings}
    if arguments.keep and default_folder(model.source, settings["trtgen"].get("dtype")).exists():
        command.parser.error(f"{model.name} has an engine, so --keep gives no first start")
    emptied = COMPILER_CACHES if arguments.keep else COMPILER_CACHES + MODEL_CACHES
    for peer, python in command.peers().items():
        with tempfile.TemporaryDirectory() as scratch:
            fresh = python._replace(variables={name: f"{scratch}/{name}" for name in emptied})
            for index in range(1 + arguments.later):
                names = {"model": model.name, "start": "later" if index else "first", "peer": peer}
                report.add(TABLE, names | time_start(peer, fresh, model, settings[peer]))


def main() -> None:
    command = Command(__doc__, ["gpt2", "llama-1b", "llama-8b"])
    command.add_peers(peer_process.PEERS)
    command.add("--later", type=int, default=1, help="how many starts follow the first")
    command.add("--keep", action="store_true", help="leave what was built to the other benchmarks")
    with command.run() as (arguments, report):
        for name in arguments.models:
            time_model(command, command.model(name), report)


if __name__ == "__main__":
    main()

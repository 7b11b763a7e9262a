"""How long does a start take? A new process goes from a checkpoint to its first token."""

import tempfile
import time

from trtgen.engine.locations import default_folder

from harness import Row
from harness.command import Command
from harness.machine import HostPeak
from harness.models import Model
from harness.report import Table
from harness.worker import Failed, Python, Worker
from peers.engines import ENGINES

CACHES = "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR"
KEPT = "TRTGEN_ENGINES", "VLLM_CACHE_ROOT"
TABLE = Table("Starts with default settings", ("model", "start", "peer"), ("seconds", "host MiB"))


def time_start(peer: str, python: Python, model: Model, settings: Row) -> Row:
    """The memory is the peak of the process and its children together."""
    job = "harness.scenarios:Scenarios", ENGINES[peer], model, settings
    started = time.perf_counter()
    with Worker(*job, python=python) as worker, HostPeak(worker.process.pid) as peak:
        try:
            worker.wait()
        except Failed as error:
            return {"error": str(error)}
        seconds = time.perf_counter() - started
    return {"seconds": seconds, "host MiB": peak.mib}


def main() -> None:
    command = Command(__doc__, ["gpt2", "llama-1b", "llama-8b"])
    command.add_peers(ENGINES)
    command.add("--later", type=int, default=1, help="how many starts follow the first")
    command.add("--keep", action="store_true", help="leave what was built to the other benchmarks")
    with command.run() as (arguments, report):
        for model in map(command.model, arguments.models):
            ours = model.settings if arguments.dtype or model.dtype == "bfloat16" else {}
            if arguments.keep and default_folder(model.source, **ours).exists():
                command.parser.error(f"{model.name} has an engine, so --keep gives no first start")
            for peer, python in command.peers().items():
                settings = arguments.vllm_settings if peer == "vllm" else ours
                with tempfile.TemporaryDirectory() as scratch:
                    caches = CACHES if arguments.keep else CACHES + KEPT
                    empty = python._replace(variables={n: f"{scratch}/{n}" for n in caches})
                    for which in ["first"] + ["later"] * arguments.later:
                        row = {"model": model.name, "start": which, "peer": peer}
                        report.add(TABLE, row | time_start(peer, empty, model, settings))


if __name__ == "__main__":
    main()

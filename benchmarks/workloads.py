"""How well are many requests served? Compares trtgen with vLLM, through their async APIs."""

import argparse
import time

from harness.command import Command
from harness.models import Model
from harness.report import Report, Table
from harness.scenarios import CASES
from harness.worker import Failed, Python, Worker
from peers.engines import ENGINES

COMPARED = "tokens/s", "TTFT p50", "TTFT p99", "ITL p50", "ITL p99", "rate"
TABLE = Table("Workloads, with times in ms", ("model", "seed", "case", "peer"), COMPARED)
LOADS = Table("The peers, with whatever their caches held at the start", ("model", "peer"))


def run(
    model: Model, peer: str, python: Python, arguments: argparse.Namespace, report: Report
) -> None:
    """The peer loads once, and has the machine to itself."""
    memory = arguments.kv_tokens * model.token_bytes
    settings = model.settings | {"kv_cache_memory": memory}
    if peer == "vllm":
        settings = {"kv_cache_memory_bytes": memory} | arguments.vllm_settings
    started, named = time.perf_counter(), {"model": model.name, "peer": peer}
    job = "harness.scenarios:Scenarios", ENGINES[peer], model, settings
    with Worker(*job, python=python) as worker:
        try:
            row = worker.call("describe") | {"start (s)": time.perf_counter() - started}
            report.add(LOADS, named | row | {"KV cache (GiB)": memory / 2**30})
            worker.call("warm_up")
            for seed, case in ((s, c) for s in arguments.seeds for c in arguments.cases):
                rows = worker.call("run", case, seed, arguments.seconds, arguments.requests)
                for name, row in rows.items():
                    report.add(TABLE, named | {"seed": seed, "case": name} | row)
        except Failed as error:
            report.add(LOADS, named | {"error": str(error)})


def main() -> None:
    command = Command(__doc__, ["gpt2", "llama-1b", "llama-8b"])
    command.add_peers(ENGINES)
    command.choose("--cases", CASES)
    command.add("--seeds", nargs="+", type=int, default=[0], help="each gives other traffic")
    command.add("--seconds", type=float, default=2, help="of arrivals")
    command.add("--requests", type=int, help="at once: else 256, and 128 above 4B parameters")
    command.add("--kv-tokens", type=int, default=2**18, help="the size of both KV caches")
    with command.run() as (arguments, report):
        for model in map(command.model, arguments.models):
            for peer, python in command.peers().items():
                run(model, peer, python, arguments, report)


if __name__ == "__main__":
    main()

"""How steady is the HTTP server? Times streams alone, under load, and beside bad clients."""

import argparse
import re
import shlex
from collections import Counter
from collections.abc import Iterator

from harness import Row
from harness.bad_clients import KINDS
from harness.command import Command
from harness.machine import HostPeak, gpu_mib, host_mib
from harness.models import Model
from harness.report import Report, Table
from harness.server import Server, serving
from harness.traffic import Traffic, summarize
from harness.worker import Failed, Worker

CASES = ["streams", "soak", *KINDS]  # in this order, as the last may leave the server busy
SOAK_PARTS = 5
STREAMS = Table("Streams over HTTP, with times in ms", ("model", "case"))
BESIDE = Table("Well-behaved streams beside bad clients, with times in ms", ("model", "beside"))
SOAK = Table("The endings of many short requests", ("model", "requests"))


def soak(server: Server, bad: Worker, arguments: argparse.Namespace) -> Iterator[Row]:
    def metrics() -> Iterator[int]:
        text = bad.call("metrics")
        for name in ("requests_total", "open_choices"):
            yield round(sum(map(float, re.findall(rf"(?m)^trtgen_{name}\S* (\S+)", text))))

    endings, (before, _) = Counter(other=0), metrics()
    for part in range(SOAK_PARTS):
        count = arguments.soak // SOAK_PARTS
        endings.update(bad.call("soak", f"soak {part}", count, 2 * arguments.streams))
        counted, still_open = metrics()
        row = {"requests": endings.total(), **endings, "counted": counted - before}
        memory = {"host MiB": host_mib(server.pid), "GPU MiB": gpu_mib(server.pid)}
        yield row | {"open": still_open} | memory


def run(model: Model, arguments: argparse.Namespace, report: Report) -> None:
    cases, seconds, named = arguments.cases, arguments.seconds, {"model": model.name}
    with (
        serving(model, arguments.processes, shlex.split(arguments.flags)) as (server, pool),
        Worker("harness.bad_clients:BadClients", server.port) as bad,
    ):

        def streams(name: str, count: int, seconds: float = seconds) -> Row:
            answers = range(128, min(512, model.positions - 128) + 1)
            with HostPeak(server.pid) as peak:
                outcomes = pool.streams(Traffic(name, [128], answers), count, seconds)
            return summarize(outcomes) | {"host MiB": peak.mib}

        bad.wait()
        if "streams" in cases:
            lone = streams("lone", 1, seconds / 2)
            report.add(STREAMS, named | {"case": "1 stream"} | lone)
            row = streams("many", arguments.streams)
            report.add(STREAMS, named | {"case": f"{arguments.streams} streams"} | row)
        if "soak" in cases:
            for row in soak(server, bad, arguments):
                report.add(SOAK, named | row)
        if kinds := [kind for kind in KINDS if kind in cases]:
            quiet = streams("quiet", arguments.good)
            report.add(BESIDE, named | {"beside": "nobody"} | quiet)
        for kind in kinds:
            bad.call("prepare", kind, model.positions)
            bad.send("burden", seconds)
            row = streams(kind, arguments.good)
            if "ITL p99" in row and "ITL p99" in quiet:
                row["p99 / quiet"] = row["ITL p99"] / quiet["ITL p99"]
            report.add(BESIDE, named | {"beside": kind} | row | {"they got": bad.receive()})
            if kind != kinds[-1]:  # a stall must not reach into the next row
                pool.streams(Traffic(kind, [16], [8], requests=1), 1, seconds=10)


def main() -> None:
    command = Command(__doc__, ["gpt2", "llama-1b"])
    command.choose("--cases", CASES)
    command.add("--seconds", type=float, default=2, help="for each row")
    command.add("--streams", type=int, default=32, help="at once")
    command.add("--good", type=int, default=8, help="streams beside the bad clients")
    command.add("--processes", type=int, default=8, help="that hold the clients")
    command.add("--soak", type=int, default=20_000, help="requests")
    command.add("--flags", default="", help="for `trtgen serve`, as in --flags='--max-batch 8'")
    with command.run() as (arguments, report):
        for model in map(command.model, arguments.models):
            try:
                run(model, arguments, report)
            except Failed as error:
                report.add(STREAMS, {"model": model.name, "case": "all", "error": str(error)})


if __name__ == "__main__":
    main()

"""How steady is the HTTP server? Times streams alone, under load, and beside bad clients."""

import argparse
import re
import shlex
from collections import Counter

from harness import Row
from harness.bad_clients import KINDS
from harness.command import Command
from harness.http_clients import ClientPool
from harness.memory import HostPeak, gpu_mib, host_mib
from harness.models import Model
from harness.report import Report, Table
from harness.server import Server, serving
from harness.traffic import Traffic, summarize
from harness.worker import Failed, Worker

CASES = ["streams", "soak", *KINDS]  # The last of these may leave the server busy.
PROMPT_LENGTH = 128
NUM_SOAK_PARTS = 5
STREAMS = Table("Streams over HTTP, with times in ms", keys=("model", "case"))
SOAK = Table("The endings of many short requests", keys=("model", "requests"))
BESIDE = Table("Good streams beside bad clients, with times in ms", keys=("model", "beside"))


class ServerBenchmark:
    def __init__(
        self,
        model: Model,
        server: Server,
        pool: ClientPool,
        arguments: argparse.Namespace,
        report: Report,
    ) -> None:
        self._model = model
        self._server = server
        self._pool = pool
        self._arguments = arguments
        self._report = report

    def run(self) -> None:
        cases = self._arguments.cases
        with Worker("harness.bad_clients:BadClients", self._server.wait_for_port()) as bad_clients:
            bad_clients.wait()
            if "streams" in cases:
                self._time_streams()
            if "soak" in cases:
                self._soak(bad_clients)
            if kinds := [kind for kind in KINDS if kind in cases]:
                self._time_beside(bad_clients, kinds)

    def streams(self, name: str, num_streams: int, seconds: float) -> Row:
        longest_answer = min(512, self._model.max_positions - PROMPT_LENGTH)
        traffic = Traffic(name, [PROMPT_LENGTH], range(128, longest_answer + 1))
        with HostPeak(self._server.process.pid) as peak:
            outcomes = self._pool.closed_loop(traffic, num_streams, seconds)
        return summarize(outcomes) | {"host MiB": peak.mib}

    def _time_streams(self) -> None:
        num_streams = self._arguments.streams
        seconds = self._arguments.seconds
        self._add(STREAMS, {"case": "1 stream"} | self.streams("lone", 1, seconds / 2))
        row = self.streams("many", num_streams, seconds)
        self._add(STREAMS, {"case": f"{num_streams} streams"} | row)

    def _soak(self, bad_clients: Worker) -> None:
        """Check that the server counts each request once, and that its memory stays level."""
        pid = self._server.process.pid
        num_requests = self._arguments.soak // NUM_SOAK_PARTS
        num_clients = 2 * self._arguments.streams
        endings = Counter(other=0)
        counted_before = metric_total(bad_clients.call("metrics"), "requests_total")
        for part in range(NUM_SOAK_PARTS):
            endings.update(bad_clients.call("soak", f"soak {part}", num_requests, num_clients))
            metrics = bad_clients.call("metrics")
            row = {
                "requests": endings.total(),
                **endings,
                "counted": metric_total(metrics, "requests_total") - counted_before,
                "open": metric_total(metrics, "open_choices"),
                "host MiB": host_mib(pid),
                "GPU MiB": gpu_mib(pid),
            }
            self._add(SOAK, row)

    def _time_beside(self, bad_clients: Worker, kinds: list[str]) -> None:
        num_streams = self._arguments.good
        seconds = self._arguments.seconds
        quiet = self.streams("quiet", num_streams, seconds)
        self._add(BESIDE, {"beside": "nobody"} | quiet)
        for kind in kinds:
            bad_clients.call("prepare", kind, self._model.max_positions)
            bad_clients.send("burden", seconds)
            row = self.streams(kind, num_streams, seconds)
            if "ITL p99" in row and "ITL p99" in quiet:
                row["p99 / quiet"] = row["ITL p99"] / quiet["ITL p99"]
            self._add(BESIDE, {"beside": kind} | row | {"they got": bad_clients.receive()})
            if kind != kinds[-1]:  # Wait for one answer, so that no stall reaches the next row.
                self._pool.closed_loop(Traffic(kind, [16], [8], num_requests=1), 1, seconds=10)

    def _add(self, table: Table, row: Row) -> None:
        self._report.add(table, {"model": self._model.name} | row)


def metric_total(metrics: str, name: str) -> int:
    """Add up one of the server's Prometheus metrics over all its labels."""
    return round(sum(map(float, re.findall(rf"(?m)^trtgen_{name}\S* (\S+)", metrics))))


def main() -> None:
    command = Command(__doc__, ["gpt2", "llama-1b"])
    command.add_choices("--cases", CASES)
    command.add("--seconds", type=float, default=2, help="for each row")
    command.add("--streams", type=int, default=32, help="at once")
    command.add("--good", type=int, default=8, help="streams beside the bad clients")
    command.add("--processes", type=int, default=8, help="that hold the clients")
    command.add("--soak", type=int, default=20_000, help="requests")
    command.add("--flags", default="", help="for `trtgen serve`, as in --flags='--max-batch 8'")
    with command.run() as (arguments, report):
        flags = shlex.split(arguments.flags)
        for model in map(command.model, arguments.models):
            try:
                with serving(model, arguments.processes, flags) as (server, pool):
                    ServerBenchmark(model, server, pool, arguments, report).run()
            except Failed as error:
                report.add(STREAMS, {"model": model.name, "case": "all", "error": str(error)})


if __name__ == "__main__":
    main()

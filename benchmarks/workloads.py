"""How well are requests served? Compares trtgen with vLLM, in their async APIs and over HTTP."""

import argparse
import json
import math
import signal
import sys
from contextlib import closing
from functools import partial

from trtgen import TrtgenError, host

from harness import Row
from harness.checkpoints import NAMES, discard, provide
from harness.command import Command
from harness.machine import bandwidth, free_bytes, restore_fast_launches
from harness.models import Model
from harness.report import Report, Table
from harness.scenarios import GROUPS, Plan, plan_for
from harness.server import ClientPool, clients_of, serving
from harness.traffic import Traffic, highest_rate, summarize
from harness.turns import take_turns
from harness.worker import Failed, Python, Worker
from peers.engines import ENGINES

COMPARED = "tokens/s", "TTFT p50", "ITL p50", "ITL p99", "step", "rate"
TABLE = Table("Workloads, with times in ms", ("model", "seed", "case", "peer"), COMPARED)
LOADS = Table("The peers, with whatever their caches held at the start", ("model", "peer"))
GIB, BUILDERS, PATIENCE = 2**30, 6, 90  # the last is seconds for a case
CLIENT_PROCESSES = max(1, min(8, host.visible_cores() // 2))


class Pair:
    """A model on a peer."""

    def __init__(self, plan: Plan, peer: str, python: Python, given: argparse.Namespace) -> None:
        self.plan, self.peer, self.python, self.given = plan, peer, python, given
        self.model, self.named = plan.model, {"model": plan.model.name, "peer": peer}
        self.settings = self.model.settings | {"kv_cache_memory": plan.cache_bytes}
        if self.model.sequence_bytes:  # or one whole context would take the room of the batch
            self.settings["max_context"] = plan.context
        if peer == "vllm":
            sizes = {"max_model_len": plan.context, "kv_cache_memory_bytes": plan.cache_bytes}
            self.settings = sizes | given.vllm_settings
        elif given.side_by_side:
            self.python = python._replace(variables={"TRTGEN_BUILDERS": str(BUILDERS)})
        # The builders of plans are gone before the cache is made. The rest is working memory.
        self.needs = 1.05 * self.model.weight_bytes + max(plan.cache_bytes, 3 * GIB) + 3 * GIB

    def start(self, **more: str) -> Worker:
        job = ENGINES[self.peer], provide(self.model), self.settings | more, self.plan
        return Worker("harness.scenarios:Scenarios", *job, python=self.python)

    def time(self, worker: Worker, seconds: float, report: Report) -> None:
        """It has the machine to itself. `seconds` is what its load took."""

        def run(worker: Worker, cases: list[str], suffix: str = "") -> None:
            worker.patience = PATIENCE * max(1, self.given.seconds)
            for seed, case in ((s, c) for s in self.given.seeds for c in cases):
                for name, row in worker.call("run", case, seed).items():
                    report.add(TABLE, self.named | {"seed": seed, "case": name + suffix} | row)

        def over_http(pool: ClientPool) -> None:
            for seed in self.given.seeds:
                for name, row in highest_over_http(pool, model, seed, self.given.seconds).items():
                    report.add(TABLE, self.named | {"seed": seed, "case": name} | row)

        model, cases = self.model, self.plan.cases
        if not worker.has_answered():
            raise Failed(f"It was not ready after {seconds:.0f} seconds.")
        row = self.named | worker.call("describe") | {"load (s)": seconds}
        row["cache (GiB)"] = self.plan.cache_bytes / GIB
        row["floor (ms)"] = model.step_bytes / bandwidth(model.device) * 1e3
        if self.peer == "vllm":
            restore_fast_launches(model.device)
        elif self.given.side_by_side:  # a load times the steps, so it too needs a quiet GPU
            worker.close()  # the next call starts it again
        run(worker, [case for case in cases if case != "http"])
        if "http" in cases and self.peer == "vllm":
            port = worker.call("port")
            worker.send("serve")
            with clients_of(port, CLIENT_PROCESSES) as pool:
                over_http(pool)
        free = free_bytes(model.device)
        worker.close()
        row["memory (GiB)"] = (free_bytes(model.device) - free) / GIB
        report.add(LOADS, row)
        if "guessing" in cases and self.peer == "trtgen":
            with self.start(speculate="ngram") as speculating:
                run(speculating, ["guessing"], " with ngram")
        if "http" in cases and self.peer == "trtgen":
            with serving(model._replace(settings=self.settings), CLIENT_PROCESSES) as (_, pool):
                over_http(pool)


def highest_over_http(pool: ClientPool, model: Model, seed: int, seconds: float) -> dict[str, Row]:
    lone = summarize(pool.streams(Traffic(f"lone {seed}", [128], [256]), 1, seconds / 2))
    if "ITL p50" not in lone:
        return {"http-lone": lone}
    arrive = partial(pool.poisson, seconds=seconds)
    return {"http-lone": lone, "http": highest_rate(f"rate {seed}", model.positions, lone, arrive)}


def run(pairs: list[Pair], arguments: argparse.Namespace, report: Report) -> None:
    def start(pair: Pair) -> Worker | None:
        try:
            return pair.start()
        except OSError as error:  # such as a full disk
            return report.add(LOADS, pair.named | {"error": str(error)})

    needs = {pair: pair.needs for pair in pairs}
    memory = min(arguments.side_by_side * GIB, free_bytes(arguments.device) - 2 * GIB)
    with closing(take_turns(needs, memory, start, arguments.deadline)) as turns:
        for pair, worker, seconds in turns:
            try:
                pair.time(worker, seconds, report)
            except Failed as error:
                report.add(LOADS, pair.named | {"error": str(error)})
            pairs.remove(pair)
            if arguments.discard and all(other.model.name != pair.model.name for other in pairs):
                discard(pair.model)


def main() -> None:
    models = ["llama-8b", "llama-1b", "gpt2"]
    command = Command(__doc__, models, f"{NAMES}. MODEL:CASE,CASE gives one its own cases")
    command.add_peers(ENGINES)
    command.add("--cases", nargs="+", choices=GROUPS, default=["usual"])
    command.add("--seeds", nargs="+", type=int, default=[0], help="each gives other traffic")
    command.add("--seconds", type=float, default=1, help="scales the cases that last a set time")
    command.add("--requests", type=int, help="at once: else 256, and 128 above 4B parameters")
    command.add("--trtgen-settings", type=json.loads, default={}, help="its arguments, as JSON")
    together = {"nargs": "?", "type": float, "const": math.inf, "default": 0, "metavar": "GIB"}
    command.add("--side-by-side", **together, help="load at once all that fit in the GPU's memory")
    command.add("--deadline", type=float, default=300, help="seconds for each load")
    command.add("--discard", action="store_true", help="delete a shape's files after its last turn")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # and its workers with it
    with command.run() as (arguments, report):
        pairs, own = [], arguments.trtgen_settings
        for name, _, listed in (model.partition(":") for model in arguments.models):
            cases = listed.split(",") if listed else arguments.cases
            if unknown := set(cases) - set(GROUPS):
                command.parser.error(f"{min(unknown)!r} is none of the cases {', '.join(GROUPS)}")
            try:
                model = command.find(name)
            except TrtgenError as error:
                report.add(LOADS, {"model": name, "peer": "trtgen", "error": str(error)})
                continue
            positions = own.get("max_context", model.positions)
            model = model._replace(settings=model.settings | own, positions=positions)
            plan = plan_for(model, cases, arguments.seconds, arguments.requests)
            pairs += [Pair(plan, *peer, arguments) for peer in reversed(command.peers().items())]
        run(pairs, arguments, report)


if __name__ == "__main__":
    main()

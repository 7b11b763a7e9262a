"""How well are requests served? Compares trtgen with vLLM, in their async APIs and over HTTP."""

import argparse
import json
import math
import signal
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from trtgen import TrtgenError, host

from harness import Row, peer_process
from harness.cases import GROUPS, OVER_HTTP, TRTGEN_ONLY, Plan, plan_for
from harness.checkpoints import KV_CACHES, MODEL_NAMES, NUM_DRAFTS, WORK, discard, provide
from harness.command import Command
from harness.http_clients import ClientPool, client_pool
from harness.machine import bandwidth, free_bytes, restore_fast_launches
from harness.models import Model
from harness.processes import Python
from harness.report import Report, Table
from harness.request_rate import http_rows
from harness.server import serving
from harness.turns import take_turns
from harness.worker import Failed, Worker

WORKLOADS = Table(
    "Workloads, with times in ms",
    keys=("model", "seed", "case", "peer"),
    compared=("tokens/s", "TTFT p50", "ITL p50", "ITL p99", "ITL mean", "step", "rate"),
)
LOADS = Table("The peers, with whatever their caches held at the start", keys=("model", "peer"))
MODELS_HELP = (
    f"{MODEL_NAMES}. MODEL+HEAD adds a random draft head ({', '.join(NUM_DRAFTS)}), and with "
    "MODEL+HEAD-adaptive trtgen chooses the number of drafts. MODEL+loraN spreads requests "
    "over N random adapters of rank 16. MODEL+images adds a vision encoder, for the case images. "
    f"MODEL+CACHE has its KV cache in 8 bits ({', '.join(KV_CACHES)}). "
    "MODEL:CASE,CASE sets a model's cases"
)
GIB = 2**30
CASE_TIMEOUT = 90  # This is in seconds.
NUM_SIDE_BY_SIDE_BUILDERS = 6
NUM_CLIENT_PROCESSES = max(1, min(8, host.visible_cores() // 2))


def trtgen_settings(plan: Plan) -> Row:
    settings = plan.model.settings | {"kv_cache_memory": plan.cache_bytes}
    if plan.model.sequence_bytes:  # Otherwise one whole context would take the room of the batch.
        settings["max_context"] = plan.max_context
    return settings


def vllm_settings(plan: Plan) -> Row:
    settings = {"max_model_len": plan.max_context, "kv_cache_memory_bytes": plan.cache_bytes}
    if plan.model.head:  # vLLM sets aside tokens and recurrent states for each sequence's drafts.
        settings["max_num_seqs"] = max(plan.num_sequences, 8)
    return settings


@dataclass(eq=False)
class Entrant:
    """One model on one peer."""

    plan: Plan
    peer: str  # "trtgen", "vllm", or "baseline", which is another checkout of trtgen.
    python: Python
    settings: Row

    @property
    def model(self) -> Model:
        return self.plan.model

    @property
    def names(self) -> Row:
        return {"model": self.model.name, "peer": self.peer}

    @property
    def bytes_needed(self) -> float:
        """Estimate the GPU memory. trtgen's plan builders have ended before its cache is made."""
        builders_or_cache = max(3 * GIB, self.plan.cache_bytes)
        return 1.05 * self.model.weight_bytes + builders_or_cache + 3 * GIB

    @property
    def cases(self) -> list[str]:
        """Return the cases that run inside the peer's process."""
        left_out = OVER_HTTP if self.peer == "trtgen" else [*OVER_HTTP, *TRTGEN_ONLY]
        return [case for case in self.plan.cases if case not in left_out]

    def start(self) -> Worker:
        kind = "vllm" if self.peer == "vllm" else "trtgen"
        arguments = kind, self.model, self.settings, self.plan
        return Worker(peer_process.FACTORY, *arguments, python=self.python)


class Benchmark:
    def __init__(self, arguments: argparse.Namespace, report: Report) -> None:
        self._arguments = arguments
        self._report = report

    def run(self, entrants: list[Entrant]) -> None:
        arguments = self._arguments
        bytes_needed = {entrant: entrant.bytes_needed for entrant in entrants}
        memory = min(arguments.side_by_side * GIB, free_bytes(arguments.device) - 2 * GIB)
        unfinished = set(entrants)
        with closing(take_turns(bytes_needed, memory, self._start, arguments.deadline)) as turns:
            for entrant, worker, load_seconds in turns:
                try:
                    self._take_turn(entrant, worker, load_seconds)
                except Failed as error:
                    self._report.add(LOADS, entrant.names | {"error": str(error)})
                unfinished.remove(entrant)
                sources_in_use = {other.model.source for other in unfinished}
                if arguments.discard and entrant.model.source not in sources_in_use:
                    discard(entrant.model)

    def _start(self, entrant: Entrant) -> Worker | None:
        try:
            provide(entrant.model)
        except OSError as error:  # For example, the disk is full.
            self._report.add(LOADS, entrant.names | {"error": str(error)})
            return None
        return entrant.start()

    def _take_turn(self, entrant: Entrant, worker: Worker, load_seconds: float) -> None:
        """Time all cases of an entrant, which has the machine to itself."""
        if not worker.has_answered():
            raise Failed(f"It was not ready after {load_seconds:.0f} seconds.")
        model = entrant.model
        load = entrant.names | worker.call("describe")
        load["load (s)"] = load_seconds
        load["cache (GiB)"] = entrant.plan.cache_bytes / GIB
        load["floor (ms)"] = model.step_bytes / bandwidth(model.device) * 1e3
        if entrant.peer == "vllm":
            restore_fast_launches(model.device)
        elif self._arguments.side_by_side:
            # trtgen times its steps as it loads, so it loads again now that the GPU is quiet.
            worker.close()

        worker.timeout = CASE_TIMEOUT * max(1, self._arguments.seconds)
        for seed in self._arguments.seeds:
            for case in entrant.cases:
                self._add(entrant, seed, worker.call("run", case, seed))
        has_http = not set(entrant.plan.cases).isdisjoint(OVER_HTTP)
        if has_http and entrant.peer == "vllm":
            port = worker.call("port")
            worker.send("serve")
            with client_pool(port, NUM_CLIENT_PROCESSES) as pool:
                self._time_http(entrant, pool)

        free_while_loaded = free_bytes(model.device)
        worker.close()
        load["memory (GiB)"] = (free_bytes(model.device) - free_while_loaded) / GIB
        self._report.add(LOADS, load)
        if has_http and entrant.peer != "vllm":
            served = model._replace(settings=entrant.settings)
            with serving(served, NUM_CLIENT_PROCESSES, python=entrant.python) as (_, pool):
                self._time_http(entrant, pool)

    def _time_http(self, entrant: Entrant, pool: ClientPool) -> None:
        for seed in self._arguments.seeds:
            self._add(entrant, seed, http_rows(pool, entrant.plan, seed))

    def _add(self, entrant: Entrant, seed: int, rows: dict[str, Row]) -> None:
        for case, row in rows.items():
            self._report.add(WORKLOADS, entrant.names | {"seed": seed, "case": case} | row)


def plan_model(command: Command, text: str) -> Plan:
    """Plan the cases for one item of --models, such as "llama-1b+dflash:lone,drafts"."""
    arguments = command.arguments
    name, _, listed_cases = text.partition(":")
    cases = listed_cases.split(",") if listed_cases else arguments.cases
    if unknown := set(cases) - set(GROUPS):
        command.parser.error(f"{min(unknown)!r} is none of the cases {', '.join(GROUPS)}")
    model = command.find(name)
    model = model._replace(
        settings=model.settings | arguments.trtgen_settings,
        max_positions=arguments.trtgen_settings.get("max_context", model.max_positions),
    )
    return plan_for(model, cases, arguments.seconds, arguments.requests)


def entrants_for(command: Command, plan: Plan) -> list[Entrant]:
    """Return vLLM first, as it takes longer to load."""
    arguments = command.arguments
    pythons = command.peers()
    entrants = []
    if "vllm" in pythons and not set(plan.cases) <= set(TRTGEN_ONLY):
        settings = vllm_settings(plan) | arguments.vllm_settings
        entrants.append(Entrant(plan, "vllm", pythons["vllm"], settings))
    if python := pythons.get("trtgen"):
        if arguments.side_by_side:
            python = python._replace(variables={"TRTGEN_BUILDERS": str(NUM_SIDE_BY_SIDE_BUILDERS)})
        entrants.append(Entrant(plan, "trtgen", python, trtgen_settings(plan)))
        if checkout := arguments.baseline:
            # An older trtgen may not read today's engines, so it builds its own.
            variables = {**python.variables, "TRTGEN_ENGINES": str(WORK / "baseline-engines")}
            older = Python(variables=variables, checkout=checkout.resolve())
            entrants.append(Entrant(plan, "baseline", older, trtgen_settings(plan)))
    return entrants


def main() -> None:
    command = Command(__doc__, ["llama-8b", "llama-1b", "gpt2"], MODELS_HELP)
    command.add_peers(peer_process.PEERS)
    command.add("--baseline", type=Path, metavar="CHECKOUT", help="an earlier trtgen, as a peer")
    command.add("--cases", nargs="+", choices=GROUPS, default=["usual"])
    command.add("--seeds", nargs="+", type=int, default=[0], help="each gives other traffic")
    command.add("--seconds", type=float, default=1, help="scales the cases that last a set time")
    command.add("--requests", type=int, help="at once: else 256, and 128 above 4B parameters")
    command.add("--trtgen-settings", type=json.loads, default={}, help="its arguments, as JSON")
    command.add(
        "--side-by-side",
        nargs="?",
        type=float,
        const=math.inf,
        default=0,
        metavar="GIB",
        help="load at once all that fit in the GPU's memory",
    )
    command.add("--deadline", type=float, default=900, help="seconds for each load")
    command.add("--discard", action="store_true", help="delete a shape's files after its last turn")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # This ends the workers too.
    with command.run() as (arguments, report):
        entrants = []
        for text in arguments.models:
            try:
                entrants += entrants_for(command, plan_model(command, text))
            except TrtgenError as error:
                name = text.partition(":")[0]
                report.add(LOADS, {"model": name, "peer": "trtgen", "error": str(error)})
        Benchmark(arguments, report).run(entrants)


if __name__ == "__main__":
    main()

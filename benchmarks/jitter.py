"""How steady is the token stream? Compares trtgen with the usual ways, under hard conditions."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from itertools import chain, takewhile
from pathlib import Path

from harness import Row
from harness.command import Command
from harness.conditions import Unavailable, busy_neighbours, cpu_quota, hold_the_gil
from harness.gaps import Task
from harness.jitter_plot import plot
from harness.models import Model
from harness.report import Table
from harness.worker import Failed, Worker
from peers.streaming import PEERS, Workload

CONDITIONS = {
    "quiet": Task(),
    "quota": Task(),
    "neighbours": Task(),
    "garbage": Task(garbage=True),
    "thread": Task(thread=True),
}
TRTGEN_ONLY = {
    "generate": Task(interface="generate"),
    "generate-thread": Task(interface="generate", thread=True),
    "astream": Task(interface="astream"),
    "top-p": Task(options=(("temperature", 1.0), ("top_p", 0.9))),
    # The GPU has run on through these pauses if its longest step stays short.
    "pause": Task(pause=time.sleep),
    "pause-with-gil": Task(pause=hold_the_gil),
    "sleeping": Task(wait="sleep"),
}
TASKS = CONDITIONS | TRTGEN_ONLY
# On an engine of the form in that report, each with the condition that it runs under.
REPORTED = {"reported": "quiet", "reported-quota": "quota"}
PROMPT_TOKENS, NEW_TOKENS = 56, 200  # which fill its 256 positions
USUAL_DTYPES = {"santacoder": "float32"}  # as in the report that the hand-written loop follows
TABLE = Table("Inter-token latency, in ms", ("model", "dtype", "condition", "peer"))


def measure(worker: Worker, condition: str, arguments: argparse.Namespace) -> Row:
    around = {
        "quota": lambda: cpu_quota(worker.process.pid, arguments.quota),
        "neighbours": busy_neighbours,
    }.get(condition, nullcontext)
    try:
        worker.wait()
        with around():
            return worker.call("run", TASKS[condition], arguments.gaps, arguments.seconds)
    except (Failed, Unavailable) as error:
        return {"error": str(error)}


def run(
    work: Workload, peers: list[str], conditions: list[str], arguments: argparse.Namespace
) -> Iterator[Row]:
    """All peers load side by side. Then one at a time is measured while the others sleep."""
    reference = "by-hand" if work.reported else "trtgen"
    with ExitStack() as stack:
        workers, tokens = {}, {}
        for name in peers:
            workers[name] = stack.enter_context(Worker("harness.gaps:Measured", name, work))
        for name, worker in workers.items():
            try:
                tokens[name] = worker.call("tokens")
            except Failed as error:
                yield {"condition": "loading", "peer": name, "error": str(error)}
        for condition in (name for name in TASKS if name in conditions):
            for name in (name for name in tokens if condition in CONDITIONS or name == "trtgen"):
                row = {"condition": condition, "peer": name}
                row |= measure(workers[name], condition, arguments)
                if name != reference and reference in tokens:
                    same = map(int.__eq__, tokens[reference], tokens[name])
                    row["same tokens"] = sum(takewhile(bool, same))
                yield row


def run_reported(model: Model, folder: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """A request's time is also given as a share of the hand-written loop's."""
    names = {usual: name for name, usual in REPORTED.items() if name in arguments.conditions}
    peers = [name for name in ("by-hand", "trtgen-on-export") if names and name in arguments.peers]
    work, by_hand = Workload(model, PROMPT_TOKENS, NEW_TOKENS, folder, reported=True), {}
    for row in run(work, peers, list(names), arguments):
        row["condition"] = condition = names.get(row["condition"], "reported")
        if "error" not in row:
            row["request"] = row["TTFT"] + (NEW_TOKENS - 1) * row["mean"]
            if row["peer"] == "by-hand":
                by_hand[condition] = row["request"]
            elif condition in by_hand:
                row["of by-hand"] = row["request"] / by_hand[condition]
        yield row


def main() -> None:
    command = Command(__doc__, ["gpt2", "llama-1b", "santacoder"])
    command.add_peers(PEERS)
    command.choose("--conditions", [*TASKS, *REPORTED])
    command.add("--gaps", type=int, default=10_000, help="a row ends at this many,")
    command.add("--seconds", type=float, default=3, help="or after this long")
    command.add("--prompt-tokens", type=int, default=128)
    command.add("--new-tokens", type=int, default=128)
    command.add("--quota", type=float, default=4, help="in cores")
    with command.run() as (arguments, report), tempfile.TemporaryDirectory() as scratch:
        sizes = arguments.prompt_tokens, arguments.new_tokens
        for name in arguments.models:
            model = command.model(name, USUAL_DTYPES.get(name, "float16"))
            if arguments.new_tokens < 2 or sum(sizes) > model.positions:
                command.parser.error("--new-tokens must be 2 or more, and fit beside the prompt")
            work = Workload(model, *sizes, Path(tempfile.mkdtemp(dir=scratch)))
            peers = arguments.peers if TASKS.keys() & arguments.conditions else []
            rows = run(work, peers, arguments.conditions, arguments)
            for row in chain(
                rows, run_reported(model, Path(tempfile.mkdtemp(dir=scratch)), arguments)
            ):
                report.add(TABLE, {"model": model.name, "dtype": model.dtype} | row)
        if measured := [row for row in report.rows[TABLE] if "error" not in row]:
            plot(measured, report.machine["device"], report.path.with_suffix(".png"))


if __name__ == "__main__":
    main()

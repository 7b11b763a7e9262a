"""How steady is the token stream? Compares trtgen with the usual ways, under hard conditions."""

import argparse
import json
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext
from itertools import takewhile
from pathlib import Path

from trtgen import TrtgenError

import report
from conditions import Unavailable, busy_neighbours, cpu_quota
from contestants import CONTESTANTS, Workload
from machine import describe_machine
from measure import Measured, Task
from models import WORK, find_model
from tables import Row
from worker import Failed, Worker

CONDITIONS = ("quiet", "quota", "neighbours", "garbage")
TRTGEN_ONLY = ("top-p", "full-context", "sleeping")
WITH_TARGETS = {("trtgen", condition) for condition in ("quiet", "quota", "top-p")}
WITH_TARGETS.add(("trtgen-on-export", "quiet"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--models", nargs="+", default=["gpt2", "santacoder"], help="also hub ids or folders")
    add("--contestants", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS), help=" ")
    everything = CONDITIONS + TRTGEN_ONLY
    add("--conditions", nargs="+", choices=everything, default=everything, help=" ")
    add("--device", choices=["cuda", "cpu"], default="cuda", help=" ")
    add("--dtype", choices=["float16", "float32"], help="else float32 for santacoder only")
    add("--gaps", type=int, default=10_000, help="for each row")
    add("--seconds", type=float, default=2, help="the most for a row that has no target")
    add("--prompt-tokens", type=int, default=128, help=" ")
    add("--new-tokens", type=int, default=128, help=" ")
    add("--max-context", type=int, default=1024, help=" ")
    add("--quota", type=float, default=4, help="in cores")
    add("--json", type=Path, default=WORK / "jitter.json", help="all figures and raw gaps")
    add("--plot", type=Path, default=WORK / "jitter.png", help="the picture")
    arguments = parser.parse_args()
    if not 2 <= arguments.new_tokens <= arguments.max_context - arguments.prompt_tokens:
        parser.error("--new-tokens must be 2 or more, and fit in --max-context with the prompt")
    return arguments


def task_for(name: str, condition: str, work: Workload, arguments: argparse.Namespace) -> Task:
    task = Task(
        arguments.gaps, math.inf if (name, condition) in WITH_TARGETS else arguments.seconds
    )
    room = work.max_context - work.prompt_tokens
    return {
        "garbage": task._replace(garbage=True),
        "top-p": task._replace(options=(("temperature", 1.0), ("top_p", 0.9))),
        "full-context": Task(room - 1, math.inf, new_tokens=room),
        "sleeping": task._replace(wait="sleep"),
    }.get(condition, task)


def measure(
    name: str, worker: Worker, condition: str, work: Workload, arguments: argparse.Namespace
) -> Row:
    around = {
        "quota": lambda: cpu_quota(worker.process.pid, arguments.quota),
        "neighbours": busy_neighbours,
    }.get(condition, nullcontext)
    try:
        worker.wait()
        with around():
            row = worker.call("run", task_for(name, condition, work, arguments))
    except (Failed, Unavailable) as error:
        return {"error": str(error)}
    if condition == "full-context":
        row["boundaries"] = report.window_boundaries(
            row["gaps_ms"], work.prompt_tokens, work.windows
        )
    return report.summarize(row["gaps_ms"], row["gpu_steps_ms"]) | row


def run(workloads: list[Workload], arguments: argparse.Namespace) -> Iterator[Row]:
    """All contestants load side by side. Then one at a time is measured while the others sleep."""
    with ExitStack() as stack:
        workers, loaded = {}, {}
        for key in ((name, work) for work in workloads for name in arguments.contestants):
            workers[key] = stack.enter_context(closing(Worker(Measured, *key)))
        for key, worker in workers.items():
            try:
                loaded[key] = worker.call("loaded")
            except Failed as error:
                loaded[key] = {"error": str(error)}

        for condition in sorted(set(arguments.conditions), key=(CONDITIONS + TRTGEN_ONLY).index):
            for (name, work), worker in workers.items():
                if condition in TRTGEN_ONLY and name != "trtgen":
                    continue
                print(f"{work.model.name}, {condition}, {name}", file=sys.stderr)
                row = {"model": work.model.name, "dtype": work.model.dtype}
                row |= {"condition": condition, "contestant": name} | loaded[name, work]
                if "error" not in row:
                    row |= measure(name, worker, condition, work, arguments)
                    if ours := loaded.get(("trtgen", work), {}).get("tokens"):
                        same = map(int.__eq__, ours, row["tokens"])
                        row["same_tokens"] = sum(takewhile(bool, same))
                yield row


def main() -> None:
    arguments = parse_arguments()
    machine = describe_machine(arguments.device)
    for path in (arguments.json, arguments.plot):
        path.parent.mkdir(parents=True, exist_ok=True)
    sizes = arguments.prompt_tokens, arguments.new_tokens, arguments.max_context
    usual = {"santacoder": "float32"}
    models = [find_model(n, arguments.dtype or usual.get(n, "float16")) for n in arguments.models]
    results = {"machine": machine, "models": [model.name for model in models], "rows": []}
    with tempfile.TemporaryDirectory() as scratch:  # a new one, so that every plan is built
        os.environ["TRTGEN_ENGINES"] = scratch
        folders = (Path(tempfile.mkdtemp(dir=scratch)) for _ in models)
        workloads = [Workload(model, arguments.device, *sizes, next(folders)) for model in models]
        for row in run(workloads, arguments):
            results["rows"].append(row)
            arguments.json.write_text(json.dumps(results))  # an interrupted run keeps its rows
    print(report.tables(results))
    report.plot(results, arguments.plot)
    print(f"Wrote {arguments.json} and {arguments.plot}", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except TrtgenError as error:
        sys.exit(f"Error: {error}")

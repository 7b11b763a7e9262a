"""How steady is the token stream? Compares trtgen with the usual ways, under hard conditions."""

import argparse
import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from harness import Row
from harness.command import Command
from harness.conditions import Unavailable, busy_neighbours, cpu_quota, hold_the_gil
from harness.gaps import Task
from harness.gpu_monitor import monitoring_gpu
from harness.jitter_plot import plot
from harness.models import Model
from harness.report import Report, Table
from harness.worker import Failed, Worker
from peers.streaming import PEERS, Workload

FOR_ALL_PEERS = {
    "quiet": Task(),
    "quota": Task(),
    "neighbours": Task(),
    "garbage": Task(makes_garbage=True),
    "thread": Task(has_computing_thread=True),
}
FOR_TRTGEN = {
    "generate": Task(interface="generate"),
    "generate-thread": Task(interface="generate", has_computing_thread=True),
    "astream": Task(interface="astream"),
    "top-p": Task(options={"temperature": 1.0, "top_p": 0.9}),
    # The GPU has run on through these pauses if its longest step stays short.
    "pause": Task(pause=time.sleep),
    "pause-with-gil": Task(pause=hold_the_gil),
    "sleeping": Task(wait="sleep"),
}
TASKS = FOR_ALL_PEERS | FOR_TRTGEN

# These repeat NVIDIA/TensorRT issue 3085: its export and its lengths, under the usual conditions.
REPORTED = {"reported": "quiet", "reported-quota": "quota"}
REPORTED_PEERS = ["by-hand", "trtgen-on-export"]
REPORTED_PROMPT_LENGTH = 56
REPORTED_ANSWER_LENGTH = 200
USUAL_DTYPES = {"santacoder": "float32"}  # That issue ran SantaCoder in FP32.

KEYS = ("model", "dtype", "condition", "peer")
TABLE = Table("Inter-token latency, in ms", KEYS)
SUSTAINED = Table("A long run, in ms, with the GPU's SM clock and power", KEYS)


def measure(worker: Worker, condition: str, arguments: argparse.Namespace) -> Row:
    try:
        worker.wait()
        with ExitStack() as surroundings:
            if condition == "quota":
                surroundings.enter_context(cpu_quota(worker.process.pid, arguments.quota))
            elif condition == "neighbours":
                surroundings.enter_context(busy_neighbours())
            return worker.call("run", TASKS[condition], arguments.gaps, arguments.seconds)
    except (Failed, Unavailable) as error:
        return {"error": str(error)}


def compare_peers(
    work: Workload, peers: list[str], conditions: list[str], arguments: argparse.Namespace
) -> Iterator[Row]:
    """Load all peers side by side. Then measure one at a time, while the others sleep."""
    if not conditions:
        return
    reference = "by-hand" if work.reported else "trtgen"
    with ExitStack() as stack:
        workers = {
            peer: stack.enter_context(Worker("harness.gaps:GapTimer", peer, work)) for peer in peers
        }
        answers = {}
        for peer, worker in workers.items():
            try:
                answers[peer] = worker.call("first_answer")
            except Failed as error:
                yield {"condition": "loading", "peer": peer, "error": str(error)}
        for condition in conditions:
            for peer, answer in answers.items():
                if condition in FOR_TRTGEN and peer != "trtgen":
                    continue
                row = {"condition": condition, "peer": peer}
                row |= measure(workers[peer], condition, arguments)
                if peer != reference and reference in answers:
                    row["same tokens"] = common_prefix_length(answer, answers[reference])
                yield row


def common_prefix_length(first: list[int], second: list[int]) -> int:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


def usual_rows(model: Model, folder: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    work = Workload(model, arguments.prompt_tokens, arguments.new_tokens, folder)
    conditions = [name for name in TASKS if name in arguments.conditions]
    return compare_peers(work, arguments.peers, conditions, arguments)


def reported_rows(model: Model, folder: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Measure the peers in the setting of NVIDIA/TensorRT issue 3085.

    These rows also give a whole request's time, and its share of the hand-written loop's.
    """
    labels = {usual: label for label, usual in REPORTED.items() if label in arguments.conditions}
    peers = [peer for peer in REPORTED_PEERS if peer in arguments.peers]
    work = Workload(model, REPORTED_PROMPT_LENGTH, REPORTED_ANSWER_LENGTH, folder, reported=True)
    by_hand_times = {}
    for row in compare_peers(work, peers, list(labels), arguments):
        label = labels.get(row["condition"], "reported")
        row["condition"] = label
        if "error" not in row:
            row["request"] = row["TTFT"] + (REPORTED_ANSWER_LENGTH - 1) * row["mean"]
            if row["peer"] == "by-hand":
                by_hand_times[label] = row["request"]
            elif label in by_hand_times:
                row["of by-hand"] = row["request"] / by_hand_times[label]
        yield row


def sustained_row(model: Model, arguments: argparse.Namespace) -> Row:
    """Time a quiet stream for so long that the GPU may reach its power cap and lower its clock."""
    names = {"model": model.name, "dtype": model.dtype, "condition": "sustained", "peer": "trtgen"}
    work = Workload(model, arguments.prompt_tokens, arguments.new_tokens, folder=Path())
    try:
        with Worker("harness.gaps:GapTimer", "trtgen", work) as worker:
            worker.wait()
            with monitoring_gpu(model.device) as gpu:
                row = worker.call("run", Task(), math.inf, arguments.sustained_seconds)
    except Failed as error:
        return names | {"error": str(error)}
    return names | row | gpu


def run_model(command: Command, name: str, report: Report) -> None:
    arguments = command.arguments
    model = command.model(name, USUAL_DTYPES.get(name, "float16"))
    fits = arguments.prompt_tokens + arguments.new_tokens <= model.max_positions
    if arguments.new_tokens < 2 or not fits:
        command.parser.error("--new-tokens must be 2 or more, and fit beside the prompt")
    for rows_of in (usual_rows, reported_rows):
        with tempfile.TemporaryDirectory() as folder:
            for row in rows_of(model, Path(folder), arguments):
                report.add(TABLE, {"model": model.name, "dtype": model.dtype} | row)


def main() -> None:
    command = Command(__doc__, ["gpt2", "llama-1b", "santacoder"])
    command.add_choices("--peers", PEERS)
    usual = [*TASKS, *REPORTED]
    command.add("--conditions", nargs="+", choices=[*usual, "sustained"], default=usual)
    command.add("--gaps", type=int, default=10_000, help="a row ends at this many,")
    command.add("--seconds", type=float, default=3, help="or after this long")
    command.add("--prompt-tokens", type=int, default=128)
    command.add("--new-tokens", type=int, default=128)
    command.add("--quota", type=float, default=4, help="in cores")
    command.add("--sustained-model", default="llama-8b", help="for the condition 'sustained'")
    command.add("--sustained-seconds", type=float, default=30)
    with command.run() as (arguments, report):
        if arguments.conditions != ["sustained"]:
            for name in arguments.models:
                run_model(command, name, report)
        if measured := [row for row in report.rows.get(TABLE, []) if "error" not in row]:
            plot(measured, report.machine["device"], report.path.with_suffix(".png"))
        if "sustained" in arguments.conditions and "trtgen" in arguments.peers:
            model = command.model(arguments.sustained_model)
            report.add(SUSTAINED, sustained_row(model, arguments))


if __name__ == "__main__":
    main()

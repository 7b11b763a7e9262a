"""How fast is a step? Compares trtgen with compiled PyTorch, ONNX Runtime and transformers."""

import argparse
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from trtgen import TrtgenError
from trtgen.models.checkpoint import Checkpoint

import speed_report
from machine import MIB, HostPeak, describe_machine
from models import SHAPES, WORK, Model, find_model
from racers import STEPS, Case, Race
from racers.floor import Copier, bytes_read
from speculation import Speculation
from tables import Row
from worker import Failed, Worker

# In the order of timing. The first three fill the GPU while they prepare, and the others only then.
RACERS = {
    "trtgen": "racers.ours:Trtgen",
    "trtgen-int8": "racers.ours:Int8",
    "transformers-static": "racers.hugging_face:Static",
    "transformers": "racers.hugging_face:Eager",
    "torch-compiled": "racers.torch_decoder:CompiledTorch",
    "onnxruntime": "racers.ort_decoder:OnnxRuntime",
}
FIRST_TOKEN = "import sys, trtgen; trtgen.Generator(*sys.argv[1:]).generate([1], max_new_tokens=1)"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--models", nargs="+", default=["gpt2", *SHAPES], help="also hub ids or folders")
    add("--without", nargs="+", choices=RACERS, default=[], help="contestants to leave out")
    add("--speculate", nargs="*", default=["smollm2", "gpt2=distilgpt2"], help="MODEL[=DRAFT]")
    add("--batches", nargs="+", type=int, default=[1, 8, 32], help=" ")
    add("--positions", nargs="+", type=int, default=[200, 2000], help="halved until they fit")
    add("--all-static", action="store_true", help="else transformers compiles only the first case")
    add("--device", choices=["cuda", "cpu"], default="cuda", help=" ")
    add("--dtype", choices=["float16", "float32"], default="float16", help=" ")
    add("--seconds", type=float, default=0.2, help="each case is repeated for this long")
    add("--json", type=Path, default=WORK / "speed.json", help="all figures")
    arguments = parser.parse_args()
    if speed_report.REFERENCE in arguments.without:
        parser.error(f"{speed_report.REFERENCE} gives the logits that the others must agree with")
    if min(arguments.positions) < STEPS or min(arguments.batches) < 1:
        parser.error(f"positions must be {STEPS} or more, and batches 1 or more")
    return arguments


def race_for(model: Model, folder: Path, arguments: argparse.Namespace) -> Race:
    limit, positions = Checkpoint(model.source).spec.max_positions, []
    for position in arguments.positions:
        while position + STEPS // 2 > limit:
            position //= 2
        positions.append(position)
    context = min(limit, 1 << (max(positions) + STEPS // 2 - 1).bit_length())
    cases = [Case(batch, position) for position in positions for batch in arguments.batches]
    return Race(model, arguments.device, cases, context, arguments.seconds, folder)


def shortened(race: Race) -> Race:
    """Two batches at the first position, which need far fewer plans."""
    cases = [case for case in race.cases[:2] if case.position == race.cases[0].position]
    context = min(race.max_context, max(1024, race.window(cases[0])))
    return race._replace(cases=cases, max_context=context)


def make(name: str, race: Race) -> Any:
    return pkgutil.resolve_name(RACERS[name])(race)


def time_start(race: Race) -> Row:
    """A new process from a checkpoint to its first token, with the default settings, twice."""
    row, variables = {"model": race.model.name}, os.environ | {"TRTGEN_ENGINES": str(race.folder)}
    for which in ("first", "later"):
        command = [sys.executable, "-c", FIRST_TOKEN, race.model.source, race.device]
        started = time.perf_counter()
        with subprocess.Popen(command, env=variables) as child:
            peak = HostPeak(child.pid)
        if child.returncode == 0:
            row |= {f"{which}_s": time.perf_counter() - started, f"{which}_mib": peak.stop()}
    return row


def run(races: list[Race], arguments: argparse.Namespace) -> Iterator[Row]:
    """All contestants prepare side by side. Then one at a time is timed while the others sleep."""
    with ExitStack() as stack:
        entries = []
        for name in (name for name in RACERS if name not in arguments.without):
            for race in races:
                if name == "transformers-static" and not arguments.all_static:
                    race = race._replace(cases=race.cases[:1])
                if name == "trtgen-int8":
                    race = shortened(race)
                worker = stack.enter_context(closing(Worker(make, name, race)))
                peak = HostPeak(worker.process.pid) if name == "trtgen" else None
                entries.append(({"model": race.model.name, "contestant": name}, race, worker, peak))
        for row, _, worker, peak in entries:
            try:
                worker.wait()
            except Failed as error:
                row["error"] = str(error)
            row |= {"host_mib": peak.stop()} if peak else {}

        for row, race, worker, _ in entries:
            print(f"{row['model']}, {row['contestant']}", file=sys.stderr)
            try:
                if "error" not in row:
                    row["outcomes"] = {case: worker.call("run", case) for case in race.cases}
                    row |= worker.call("extras") if row["contestant"].startswith("trtgen") else {}
            except Failed as error:
                row["error"] = str(error)
            worker.close()
            yield row


def speculate(pair: str, arguments: argparse.Namespace, folder: Path) -> list[Row]:
    with closing(Worker(Speculation, pair, arguments.device, arguments.dtype, folder)) as worker:
        return worker.call("run")


def main() -> None:
    arguments = parse_arguments()
    results = {"machine": describe_machine(arguments.device), "dtype": arguments.dtype}
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    models = [find_model(name, arguments.dtype) for name in arguments.models]
    with tempfile.TemporaryDirectory() as scratch:  # a new one, so that every plan is built
        races = [
            race_for(model, Path(tempfile.mkdtemp(dir=scratch)), arguments) for model in models
        ]
        with closing(Worker(Copier, races[0])) as copier:
            results["bandwidth"] = bandwidth = copier.call("bandwidth")
        results["start"] = time_start(races[0])

        floors, sizes, rows = {}, {}, []
        for race in races:
            checkpoint, name = Checkpoint(race.model.source), race.model.name
            files = (*checkpoint.folder.glob("*.safetensors"), *checkpoint.folder.glob("*.bin"))
            sizes[name] = sum(file.stat().st_size for file in files) / MIB
            for case in race.cases:
                floors[name, case] = bytes_read(checkpoint.spec, arguments.dtype, case) / bandwidth
        for row in run(races, arguments):
            rows.append(row | {"checkpoint_mib": sizes[row["model"]]})
            results |= speed_report.summarize(rows, floors)
            arguments.json.write_text(json.dumps(results))  # an interrupted run keeps its rows
        results["speculation"] = []
        for pair in arguments.speculate:
            results["speculation"] += speculate(
                pair, arguments, Path(tempfile.mkdtemp(dir=scratch))
            )
            arguments.json.write_text(json.dumps(results))
    print(speed_report.tables(results))


if __name__ == "__main__":
    try:
        main()
    except TrtgenError as error:
        sys.exit(f"Error: {error}")

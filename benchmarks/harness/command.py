"""The command line that every benchmark has."""

import argparse
import json
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trtgen import TrtgenError

from harness.checkpoints import NAMES, WORK, find_model, provide
from harness.machine import describe_machine
from harness.models import Model
from harness.report import Report
from harness.worker import Failed, Python


class Command:
    def __init__(self, question: str, models: list[str], models_help: str = NAMES) -> None:
        formatter = argparse.ArgumentDefaultsHelpFormatter
        self.parser = argparse.ArgumentParser(description=question, formatter_class=formatter)
        self.add("--models", nargs="+", default=models, help=models_help)
        self.add("--device", choices=["cuda", "cpu"], default="cuda")
        self.add(
            "--dtype", choices=["float16", "bfloat16", "float32"], help="else 16 bits on a GPU"
        )
        self.add("--out", type=Path, default=WORK / "results", help="a folder for all figures")

    def add(self, *names: str, help: str = " ", **settings: Any) -> None:
        self.parser.add_argument(*names, help=help, **settings)

    def choose(self, flag: str, choices: Iterable[str]) -> None:
        self.add(flag, nargs="+", choices=(choices := list(choices)), default=choices)

    def add_peers(self, names: Iterable[str]) -> None:
        self.choose("--peers", names)
        self.add("--vllm", metavar="PYTHON", help="an interpreter that has vLLM, as a peer")
        self.add("--vllm-settings", type=json.loads, default={}, help="its arguments, as JSON")

    def peers(self) -> dict[str, Python]:
        """Those that were chosen and can run, each with what runs it."""
        programs = {"trtgen": sys.executable, "vllm": self.arguments.vllm}
        return {name: Python(programs[name]) for name in self.arguments.peers if programs[name]}

    def find(self, name: str, usual_dtype: str = "float16") -> Model:
        return find_model(name, self.arguments.dtype, self.arguments.device, usual_dtype)

    def model(self, name: str, usual_dtype: str = "float16") -> Model:
        return provide(self.find(name, usual_dtype))

    @contextmanager
    def run(self) -> Iterator[tuple[argparse.Namespace, Report]]:
        self.arguments = arguments = self.parser.parse_args()
        name = f"{Path(self.parser.prog).stem}-{time.strftime('%Y%m%d-%H%M%S')}"
        try:
            report = Report(arguments.out / name, describe_machine(arguments.device))
            yield arguments, report
        except (TrtgenError, Failed) as error:
            sys.exit(f"Error: {error}")
        print(report.markdown(), f"The figures are in {report.path}.*", sep="\n")

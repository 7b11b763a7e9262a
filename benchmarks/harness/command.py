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

from harness.checkpoints import HUB_IDS, SHAPES, WORK, find_model
from harness.machine import describe_machine
from harness.models import Model
from harness.report import Report
from harness.worker import Failed, Python

MODELS = f"{', '.join([*HUB_IDS, *SHAPES])}, hub ids or folders"


class Command:
    def __init__(self, question: str, models: list[str], models_help: str = MODELS) -> None:
        formatter = argparse.ArgumentDefaultsHelpFormatter
        self.parser = argparse.ArgumentParser(description=question, formatter_class=formatter)
        self.add("--models", nargs="+", default=models, help=models_help)
        self.add("--device", choices=["cuda", "cpu"], default="cuda")
        self.add("--dtype", choices=["float16", "float32"], help="else float16, on a CPU float32")
        self.add("--out", type=Path, default=WORK / "results", help="a folder for all figures")

    def add(self, *names: str, help: str = " ", **settings: Any) -> None:
        self.parser.add_argument(*names, help=help, **settings)

    def choose(self, flag: str, choices: Iterable[str]) -> None:
        self.add(flag, nargs="+", choices=(choices := list(choices)), default=choices)

    def add_peers(self, names: Iterable[str]) -> None:
        self.choose("--peers", names := list(names))
        if "baseline" in names:
            self.add("--baseline", type=_checkout, help="another checkout of trtgen, as a peer")
        if "vllm" in names:
            self.add("--vllm", metavar="PYTHON", help="an interpreter that has vLLM, as a peer")
            self.add("--vllm-settings", type=json.loads, default={}, help="its arguments, as JSON")

    def peers(self) -> dict[str, Python]:
        """Those that were chosen and can run, each with what runs it."""
        given, peers = vars(self.arguments), {}
        for name in self.arguments.peers:
            if name not in ("baseline", "vllm"):
                peers[name] = Python()
            elif given[name]:
                peers[name] = Python(**{"program" if name == "vllm" else "checkout": given[name]})
        return peers

    def model(self, name: str, usual_dtype: str = "float16") -> Model:
        device = self.arguments.device
        dtype = self.arguments.dtype or ("float32" if device == "cpu" else usual_dtype)
        return find_model(name, dtype, device)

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


def _checkout(path: str) -> Path:
    if not Path(path, "trtgen", "__init__.py").exists():
        raise argparse.ArgumentTypeError(f"{path} is no checkout of trtgen")
    return Path(path).resolve()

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

from harness.checkpoints import MODEL_NAMES, WORK, find_model, provide, with_feature
from harness.machine import describe_machine
from harness.models import Model
from harness.processes import Python
from harness.report import Report
from harness.worker import Failed


class Command:
    """A benchmark's command line. The benchmark adds its flags, and then works inside `run`."""

    def __init__(
        self, description: str, default_models: list[str], models_help: str = MODEL_NAMES
    ) -> None:
        self.parser = argparse.ArgumentParser(
            description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
        )
        self.add("--models", nargs="+", default=default_models, help=models_help)
        self.add("--device", choices=["cuda", "cpu"], default="cuda")
        self.add(
            "--dtype", choices=["float16", "bfloat16", "float32"], help="else 16 bits on a GPU"
        )
        self.add("--out", type=Path, default=WORK / "results", help="a folder for all figures")

    def add(self, *names: str, help: str = " ", **settings: Any) -> None:
        """Add a flag. argparse shows a default only for a flag that has some help text."""
        self.parser.add_argument(*names, help=help, **settings)

    def add_choices(self, flag: str, choices: Iterable[str]) -> None:
        """Add a flag that selects some of the choices, and by default all."""
        self.add(flag, nargs="+", choices=list(choices), default=list(choices))

    def add_peers(self, names: Iterable[str]) -> None:
        """Add the flags of a benchmark that compares trtgen with vLLM."""
        self.add_choices("--peers", names)
        self.add("--vllm", metavar="PYTHON", help="an interpreter that has vLLM, as a peer")
        self.add("--vllm-settings", type=json.loads, default={}, help="its arguments, as JSON")

    def peers(self) -> dict[str, Python]:
        """Return the interpreter of each chosen peer. vLLM is left out unless it was given one."""
        programs = {"trtgen": sys.executable, "vllm": self.arguments.vllm}
        return {name: Python(programs[name]) for name in self.arguments.peers if programs[name]}

    def find(self, name: str, usual_dtype: str = "float16") -> Model:
        """Describe a model, such as "llama-1b+dflash", without writing the files of a shape."""
        base, _, feature = (name, "", "") if Path(name).is_dir() else name.partition("+")
        model = find_model(base, self.arguments.dtype, self.arguments.device, usual_dtype)
        return with_feature(model, feature)

    def model(self, name: str, usual_dtype: str = "float16") -> Model:
        """Return a model whose checkpoint is on the disk."""
        return provide(self.find(name, usual_dtype))

    @contextmanager
    def run(self) -> Iterator[tuple[argparse.Namespace, Report]]:
        """Parse the command line and open a report, whose tables are printed at the end."""
        self.arguments = self.parser.parse_args()
        name = f"{Path(self.parser.prog).stem}-{time.strftime('%Y%m%d-%H%M%S')}"
        try:
            report = Report(self.arguments.out / name, describe_machine(self.arguments.device))
            yield self.arguments, report
        except (TrtgenError, Failed) as error:
            sys.exit(f"Error: {error}")
        print(report.markdown())
        print(f"The figures are in {report.path}.*")

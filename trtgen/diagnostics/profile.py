"""Recording a generation with Nsight Systems."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import trtgen
from trtgen.child import failure, run_in_child
from trtgen.diagnostics.timeline import Timeline, read_timeline
from trtgen.errors import ArgumentError, TrtgenError, whole_number
from trtgen.executor.devices import choose_gpu

GET_NSYS = (
    "`trtgen profile` needs Nsight Systems. Get it from "
    "https://developer.nvidia.com/nsight-systems and put nsys on the PATH."
)
NSYS_FLAGS = (
    *("--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none"),
    "--cuda-graph-trace=node",  # Without it, a whole step is one bar.
    *("--capture-range=cudaProfilerApi", "--capture-range-end=stop"),
)


def profile(
    location: str,
    settings: Mapping[str, Any],
    report: Path,
    prompt_tokens: int,
    new_tokens: int,
    batch: int,
) -> Timeline:
    """Record one warm generation into `report`, and read it back. `settings` are Generator's."""
    nsys = shutil.which("nsys")
    if nsys is None:
        raise TrtgenError(GET_NSYS)
    device = settings.get("device", "auto")
    if choose_gpu("cuda" if device == "auto" else device) is None:
        raise ArgumentError("profile records a GPU, so its device cannot be the CPU.")
    if report.suffix != ".nsys-rep":
        raise ArgumentError(f"The report's name must end in .nsys-rep, and {report} does not.")
    if report.exists():
        raise TrtgenError(f"{report} exists. Remove it, or name another report with --output.")

    # This first load builds any missing plans, outside the profiler.
    with trtgen.Generator(location, **settings) as generator:
        prompt_tokens = whole_number("--prompt-tokens", prompt_tokens, 1, generator.max_context - 3)
        new_tokens = whole_number("--max-new-tokens", new_tokens, 3)
        new_tokens = min(new_tokens, generator.max_context - prompt_tokens)
        batch = whole_number("--batch", batch, 1, generator.max_batch)

    with tempfile.TemporaryDirectory() as folder:
        # nsys would expand a % in the user's name for the report, so it writes to ours.
        recorded = Path(folder, "report.nsys-rep")
        child = run_in_child(
            _generate,
            location,
            json.dumps({**settings, "reuse_cache": False}),
            *map(str, (prompt_tokens, new_tokens, batch)),
            under=[nsys, "profile", *NSYS_FLAGS, f"--output={recorded}"],
        )
        if child.returncode or not recorded.exists():
            printed = child.stdout.decode(errors="replace")[-1000:]
            raise TrtgenError(f"nsys wrote no report. {failure(child)}\n{printed}")
        try:
            shutil.copyfile(recorded, report)
        except OSError as error:
            raise TrtgenError(f"Cannot keep the report: {error}") from error

        database = Path(folder, "report.sqlite")
        command = [nsys, "export", "--type=sqlite", f"--output={database}", str(recorded)]
        export = subprocess.run(command, capture_output=True)
        if export.returncode:
            raise TrtgenError(f"nsys could not export {report}. {failure(export)}")
        return read_timeline(database, new_tokens)


def _generate(location: str, settings: str, *sizes: str) -> None:
    """Run under nsys: generate once to warm up, and once more while the profiler records."""
    from cuda.bindings import driver as cu

    from trtgen.executor.cuda.driver import Gpu, call

    prompt_tokens, new_tokens, batch = map(int, sizes)
    prompts = [[0] * prompt_tokens] * batch
    generator = trtgen.Generator(location, **json.loads(settings))
    with generator, Gpu(choose_gpu(generator.device) or 0):
        generator.generate(prompts, max_new_tokens=new_tokens, ignore_eos=True)
        call(cu.cuProfilerStart)
        generator.generate(prompts, max_new_tokens=new_tokens, ignore_eos=True)
        call(cu.cuProfilerStop)

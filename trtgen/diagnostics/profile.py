"""Recording a generation with Nsight Systems."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trtgen import Generator
from trtgen.child import failure, run_in_child
from trtgen.diagnostics.timeline import Timeline, read_timeline
from trtgen.errors import ArgumentError, TrtgenError, whole_number
from trtgen.executor.devices import choose_gpu

GET_NSYS = (
    "`trtgen profile` needs Nsight Systems. Get it from "
    "https://developer.nvidia.com/nsight-systems and put nsys on the PATH."
)
FLAGS = (
    *("--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none"),
    "--cuda-graph-trace=node",  # else a whole step is one bar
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
    device = settings.get("device", "auto")
    if not (nsys := shutil.which("nsys")):
        raise TrtgenError(GET_NSYS)
    if choose_gpu("cuda" if device == "auto" else device) is None:
        raise ArgumentError("profile records a GPU, so its device cannot be the CPU.")
    if report.suffix != ".nsys-rep":
        raise ArgumentError(f"The report's name must end in .nsys-rep, and {report} does not.")
    if report.exists():
        raise TrtgenError(f"{report} exists. Remove it, or name another report with --output.")
    with Generator(location, **settings) as generator:  # any plans are built outside the profiler
        limit = generator.max_context
    sizes = (
        whole_number("--prompt-tokens", prompt_tokens, 1, limit - 3),
        min(whole_number("--max-new-tokens", new_tokens, 3), limit - prompt_tokens),
        whole_number("--batch", batch, 1, generator.max_batch),
    )

    with tempfile.TemporaryDirectory() as folder:
        recorded, database = Path(folder, "report.nsys-rep"), Path(folder, "report.sqlite")
        under = [nsys, "profile", *FLAGS, f"--output={recorded}"]
        child = run_in_child(
            _generate, location, json.dumps(settings), *map(str, sizes), under=under
        )
        if child.returncode or not recorded.exists():
            said = child.stdout.decode(errors="replace")[-1000:]
            raise TrtgenError(f"nsys wrote no report. {failure(child)}\n{said}")
        try:
            shutil.copyfile(recorded, report)
        except OSError as error:
            raise TrtgenError(f"Cannot keep the report: {error}") from error
        command = [nsys, "export", "--type=sqlite", f"--output={database}", str(recorded)]
        if (export := subprocess.run(command, capture_output=True)).returncode:
            raise TrtgenError(f"nsys could not export {report}. {failure(export)}")
        return read_timeline(database, new_tokens=sizes[1])


def _generate(location: str, settings: str, *sizes: str) -> None:
    from cuda.bindings import driver as cu

    from trtgen.executor.cuda.driver import Gpu, call

    prompt_tokens, new_tokens, batch = map(int, sizes)
    prompts = [[0] * prompt_tokens] * batch
    generator = Generator(location, **json.loads(settings) | {"reuse_cache": False})
    with generator, Gpu(choose_gpu(generator.device) or 0):
        generator.generate(prompts, max_new_tokens=new_tokens, ignore_eos=True)
        call(cu.cuProfilerStart)
        generator.generate(prompts, max_new_tokens=new_tokens, ignore_eos=True)
        call(cu.cuProfilerStop)

"""What do the default settings give on a small card, and how much host memory does a build take?

The GPU's other memory is taken first. Without a GPU or a size for the card, a model is only built.
"""

from pathlib import Path

from trtgen import Generator, TrtgenError

from harness import Row
from harness.command import Command
from harness.memory import MIB, HostPeak
from harness.models import GREEDY, Model, random_prompt
from harness.report import Table
from harness.small_card import GIB, free_gpu_bytes, small_card
from harness.worker import Worker

FREE_GIB = {"qwen3-8b-int4": 6.9, "gpt-oss-20b": 14.6}  # This is free on cards of 8 and 16 GB.
NEW_TOKENS = 32
TABLE = Table("Default settings on a small card", keys=("model", "free GiB"))
BUILDS = Table("The peak of a build's host memory", keys=("model",))


def measure_build(model: Model, folder: Path | None = None) -> Row:
    """Build the model's engine in a new process. The peak counts the files that it has mapped."""
    with (
        Worker("harness.small_card:build_engine", model, folder) as worker,
        HostPeak(worker.process.pid) as peak,
    ):
        worker.wait()
    checkpoint_bytes = sum(path.stat().st_size for path in Path(model.source).glob("*.safetensors"))
    return {"checkpoint GiB": checkpoint_bytes / GIB, "host GiB": peak.mib * MIB / GIB}


def load_and_fill_context(model: Model) -> Row:
    try:
        with Generator(model.source, "cuda", **model.settings) as generator:
            prompt = random_prompt(generator.max_context - NEW_TOKENS)
            result = generator.generate(prompt, max_new_tokens=NEW_TOKENS, **GREEDY)
            return {
                "max_context": generator.max_context,
                "max_batch": generator.max_batch,
                "tokens reached": len(prompt) + len(result.token_ids),
                "GiB left": free_gpu_bytes() / GIB,
            }
    except TrtgenError as error:
        return {"error": str(error)}


def main() -> None:
    command = Command(__doc__, [*FREE_GIB, "llama-8b-nvfp4"])
    command.add("--free", type=float, help="GiB to leave beside the CUDA context; else the model's")
    command.add("--warm", action="store_true", help="build the plans first, with all the memory")
    with command.run() as (arguments, report):
        for name in arguments.models:
            free_gib = arguments.free or FREE_GIB.get(name)
            model = command.model(name)
            names = {"model": model.name, "peer": "trtgen"}
            report.add(BUILDS, names | {"case": "build"} | measure_build(model))
            if not free_gib or arguments.device != "cuda":
                continue
            if arguments.warm:  # With little free memory, few processes build plans at once.
                Generator(model.source, "cuda", **model.settings).close()
            with small_card(int(free_gib * GIB)):
                row = load_and_fill_context(model)
            report.add(TABLE, names | {"case": "small card", "free GiB": free_gib} | row)


if __name__ == "__main__":
    main()

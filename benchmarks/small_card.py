"""What do the default settings give on a small card? The GPU's other memory is taken first."""

from trtgen import Generator, TrtgenError

from harness import Row
from harness.command import Command
from harness.models import GREEDY, Model, random_prompt
from harness.report import Table
from harness.small_card import GIB, free_gpu_bytes, small_card

FREE_GIB = {"qwen3-8b-int4": 6.9, "gpt-oss-20b": 14.6}  # This is free on cards of 8 and 16 GB.
NEW_TOKENS = 32
TABLE = Table("Default settings on a small card", keys=("model", "free GiB"))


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
    command = Command(__doc__, list(FREE_GIB))
    command.add("--free", type=float, help="GiB to leave beside the CUDA context; else the model's")
    command.add("--warm", action="store_true", help="build the plans first, with all the memory")
    with command.run() as (arguments, report):
        if arguments.device != "cuda":
            command.parser.error("this needs a GPU")
        for name in arguments.models:
            free_gib = arguments.free or FREE_GIB.get(name)
            if not free_gib:
                command.parser.error(f"{name} needs --free")
            model = command.model(name)
            if arguments.warm:  # With little free memory, few processes build plans at once.
                Generator(model.source, "cuda", **model.settings).close()
            with small_card(int(free_gib * GIB)):
                row = load_and_fill_context(model)
            report.add(TABLE, {"model": model.name, "free GiB": free_gib} | row)


if __name__ == "__main__":
    main()

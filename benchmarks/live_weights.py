"""How long do `update_weights`, `sleep` and `wake` take, and how much memory does `sleep` free?"""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from transformers import AutoModelForCausalLM

from trtgen import Generator

from harness import Row
from harness.command import Command
from harness.models import GREEDY, Model, random_prompt
from harness.report import Table
from harness.small_card import free_gpu_bytes
from harness.worker import Failed

NUM_ROUNDS = 3
TABLE = Table("Seconds for each round of training", keys=("model", "case"))


def seconds(call: Callable[[], None]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def trainer_weights(model: Model) -> dict[str, torch.Tensor]:
    trainer = AutoModelForCausalLM.from_pretrained(model.source, dtype=getattr(torch, model.dtype))
    return trainer.to(model.device).state_dict()


def rounds(model: Model, tensors: dict[str, torch.Tensor]) -> Iterator[Row]:
    """Time rounds of updating the weights, sleeping and waking.

    The new weights are the checkpoint's own, so a round must not change the logits.
    """
    on_gpu = model.device == "cuda"
    free_before = free_gpu_bytes() if on_gpu else 0
    with Generator(model.source, model.device, **model.settings) as generator:
        prompt = random_prompt(16)
        before = generator.logits(prompt)
        free_awake = free_gpu_bytes() if on_gpu else 0
        for number in range(1, NUM_ROUNDS + 1):
            generator.generate(prompt, max_new_tokens=8, **GREEDY)
            row = {"update": seconds(partial(generator.update_weights, tensors))}
            row["sleep"] = seconds(generator.sleep)
            if on_gpu:
                torch.cuda.empty_cache()
                row["share freed"] = (free_gpu_bytes() - free_awake) / (free_before - free_awake)
            row["wake"] = seconds(generator.wake)
            if not (generator.logits(prompt) - before).std() < 0.05 * before.std():
                raise Failed("The logits changed, though the weights did not.")
            yield {"model": model.name, "peer": "trtgen", "case": f"round {number}"} | row


def main() -> None:
    command = Command(__doc__, ["llama-1b", "llama-8b"])
    with command.run() as (arguments, report):
        for model in map(command.model, arguments.models):
            for row in rounds(model, trainer_weights(model)):
                report.add(TABLE, row)


if __name__ == "__main__":
    main()

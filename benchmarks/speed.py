"""How fast is a step? Compares trtgen with transformers, and with reading its bytes once."""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtgen import Generator

from harness import Row
from harness.command import Command
from harness.machine import bandwidth
from harness.models import GREEDY, Model, random_prompt
from harness.report import Table

NUM_STEPS = 40
FORCED_TOKEN = 7  # Both peers decode this token, and their logits for the next are compared.
TOLERANCE = 0.1  # This is a share of the logits' spread. A wrong model is off by 1 or more.
USUAL_CASES = ["1@200", "8@200", "32@200", "1@2000", "32@2000", "1@30000"]
TABLE = Table("Steps, in ms", keys=("model", "batch", "position", "peer"), compared=("step",))


class Case(NamedTuple):
    batch: int
    position: int  # The sequences have this length in the middle of the timed steps.

    @property
    def prompts(self) -> list[list[int]]:
        """Return prompts that all differ, so that prefix caching shares no block between them."""
        length = max(1, self.position - NUM_STEPS // 2)
        return [random_prompt(length, seed=(*self, index)) for index in range(self.batch)]


def trtgen_gaps(generator: Generator, case: Case) -> list[float]:
    """Return the times of the steps in which every sequence decodes."""
    results = generator.generate(case.prompts, max_new_tokens=NUM_STEPS + case.batch - 1, **GREEDY)
    token_times = [
        np.cumsum([result.timings.time_to_first_token, *result.timings.gaps]) for result in results
    ]
    last_to_begin = max(token_times, key=lambda times: times[0])
    first_ending = min(times[-1] for times in token_times)
    return np.diff(last_to_begin[last_to_begin <= first_ending]).tolist()


class Transformers:
    def __init__(self, model: Model) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans for long at each new length.
        self._model = AutoModelForCausalLM.from_pretrained(model.source, dtype=model.dtype)
        self._model.to(model.device).requires_grad_(False)
        self._model.generation_config.eos_token_id = None
        self._tensor = partial(torch.tensor, device=model.device)

    def gaps(self, case: Case) -> list[float]:
        times = []
        input_ids = self._tensor(case.prompts)
        self._model.generate(
            input_ids,
            attention_mask=input_ids.new_ones(input_ids.shape),
            max_new_tokens=NUM_STEPS,
            do_sample=False,
            streamer=SimpleNamespace(
                put=lambda _: times.append(time.perf_counter()), end=lambda: None
            ),
        )
        return np.diff(times[1:]).tolist()  # A streamer gets the prompts first.

    def next_logprobs(self, tokens: list[int]) -> NDArray:
        logits = self._model(self._tensor([tokens]), logits_to_keep=1).logits
        return logits[0, -1].float().log_softmax(0).cpu().numpy()


def verdict(top_logprobs: dict[int, float], reference: NDArray) -> Row:
    """Return trtgen's error against the reference's log-probabilities, or refuse its time."""
    differences = np.array(list(top_logprobs.values())) - reference[list(top_logprobs)]
    error = float(np.sqrt(np.mean(differences**2)) / reference.std())
    if error <= TOLERANCE:
        return {"logit error": error}
    return {"error": f"Its logits are off by {error:.2g}, so its time does not count."}


def check_logits(generator: Generator, transformers: Transformers, case: Case) -> Row:
    """Check a decoding step of the case's last sequence, within its whole batch."""
    results = generator.generate(
        case.prompts, max_new_tokens=2, logit_bias={FORCED_TOKEN: 1e4}, logprobs=20, **GREEDY
    )
    reference = transformers.next_logprobs([*case.prompts[-1], FORCED_TOKEN])
    return verdict(results[-1].top_logprobs[1], reference)


def median_step(measure_gaps: Callable[[], list[float]], seconds: float) -> Row:
    started = time.perf_counter()
    gaps = measure_gaps()
    while time.perf_counter() - started < seconds:
        gaps += measure_gaps()
    return {"step": float(np.median(gaps)) * 1e3}


def rows_of(model: Model, cases: list[Case], arguments: argparse.Namespace) -> Iterator[Row]:
    cases = [case for case in cases if case.position + NUM_STEPS // 2 <= model.max_positions]
    num_tokens = max([8192] + [case.batch * (case.position + 256) for case in cases])
    cache_bytes = num_tokens * model.token_bytes + 64 * model.sequence_bytes
    settings = model.settings | {"kv_cache_memory": cache_bytes}
    transformers = Transformers(model) if "transformers" in arguments.peers else None
    with Generator(model.source, model.device, **settings) as generator:
        for case in cases:
            rows = {"trtgen": median_step(partial(trtgen_gaps, generator, case), arguments.seconds)}
            if transformers:
                rows["trtgen"] |= check_logits(generator, transformers, case)
                measure_gaps = partial(transformers.gaps, case)
                rows["transformers"] = median_step(measure_gaps, arguments.seconds)
            bytes_read = model.step_bytes + case.batch * case.position * model.token_bytes
            rows["floor"] = {"step": bytes_read / bandwidth(model.device) * 1e3}
            for peer in arguments.peers:
                yield {"model": model.name, **case._asdict(), "peer": peer} | rows[peer]


def main() -> None:
    command = Command(__doc__, ["gpt2", "llama-1b", "llama-8b"])
    command.add_choices("--peers", ["trtgen", "transformers", "floor"])
    command.add("--cases", nargs="+", default=USUAL_CASES, metavar="BATCH@POSITION")
    command.add("--seconds", type=float, default=0.5, help="each case is repeated for this long")
    with command.run() as (arguments, report):
        cases = [Case(*map(int, text.split("@"))) for text in arguments.cases]
        for name in arguments.models:
            for row in rows_of(command.model(name), cases, arguments):
                report.add(TABLE, row)


if __name__ == "__main__":
    main()

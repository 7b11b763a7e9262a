"""How fast is a step? Compares trtgen with transformers, and with reading its bytes once."""

import time
from collections.abc import Callable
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

STEPS, FED = 40, 7  # the steps that are timed, and the token whose step's logits are compared
TOLERANCE = 0.1  # of the spread of the logits. A wrong model is off by 1 or more.
TABLE = Table("Steps, in ms", ("model", "batch", "position", "peer"), compared=("step",))


class Case(NamedTuple):
    batch: int
    position: int  # in the middle of the timed steps

    @property
    def prompts(self) -> list[list[int]]:
        """They all differ, so that prefix caching shares no block between them."""
        length = max(1, self.position - STEPS // 2)
        return [random_prompt(length, (*self, row)) for row in range(self.batch)]


def trtgen_gaps(generator: Generator, case: Case) -> list[float]:
    """Only the steps in which every sequence decodes."""
    results = generator.generate(case.prompts, max_new_tokens=STEPS + case.batch - 1, **GREEDY)
    times = [np.cumsum([r.timings.time_to_first_token, *r.timings.gaps]) for r in results]
    latest, end = max(times, key=lambda t: t[0]), min(t[-1] for t in times)
    return np.diff(latest[latest <= end]).tolist()


class Transformers:
    def __init__(self, model: Model) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans for long at each new length
        self.model = AutoModelForCausalLM.from_pretrained(model.source, dtype=model.dtype)
        self.model.to(model.device).generation_config.eos_token_id = None
        self.tensor = lambda ids: torch.tensor(ids, device=model.device)

    def gaps(self, case: Case) -> list[float]:
        times, prompts = [], self.tensor(case.prompts)
        clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=list)
        options = {"max_new_tokens": STEPS, "do_sample": False, "streamer": clock}
        self.model.generate(prompts, attention_mask=prompts * 0 + 1, **options)
        return np.diff(times[1:]).tolist()  # the prompt comes first

    def logprobs(self, tokens: list[int]) -> NDArray:
        logits = self.model.requires_grad_(False)(self.tensor([tokens]), logits_to_keep=1).logits
        return logits[0, -1].float().log_softmax(0).cpu().numpy()


def verdict(best: dict[int, float], reference: NDArray) -> Row:
    errors = np.array(list(best.values())) - reference[list(best)]
    if (error := float(np.sqrt(np.mean(errors**2)) / reference.std())) <= TOLERANCE:
        return {"logit error": error}
    return {"error": f"Its logits are off by {error:.2g}, so its time does not count."}


def timed(gaps: Callable[..., list[float]], *arguments: object, seconds: float) -> Row:
    started, pooled = time.perf_counter(), gaps(*arguments)
    while time.perf_counter() - started < seconds:
        pooled += gaps(*arguments)
    return {"step": float(np.median(pooled)) * 1e3}


def main() -> None:
    command = Command(__doc__, ["gpt2", "llama-1b", "llama-8b"])
    command.choose("--peers", ["trtgen", "transformers", "floor"])
    usual = ["1@200", "8@200", "32@200", "1@2000", "32@2000", "1@30000"]
    command.add("--cases", nargs="+", default=usual, metavar="BATCH@POSITION")
    command.add("--seconds", type=float, default=0.5, help="each case is repeated for this long")
    with command.run() as (arguments, report):
        peers, seconds = arguments.peers, arguments.seconds
        asked = [Case(*map(int, text.split("@"))) for text in arguments.cases]
        for model in map(command.model, arguments.models):
            cases = [case for case in asked if case.position + STEPS // 2 <= model.positions]
            tokens = max([8192] + [case.batch * (case.position + 256) for case in cases])
            memory = tokens * model.token_bytes + 64 * model.sequence_bytes
            theirs = Transformers(model) if "transformers" in peers else None
            settings = model.settings | {"kv_cache_memory": memory}
            with Generator(model.source, model.device, **settings) as ours:
                for case in cases:
                    rows = {"trtgen": timed(trtgen_gaps, ours, case, seconds=seconds)}
                    if theirs:
                        forced = GREEDY | {"logit_bias": {FED: 1e4}, "logprobs": 20}
                        result = ours.generate(case.prompts, max_new_tokens=2, **forced)[-1]
                        reference = theirs.logprobs([*case.prompts[-1], FED])
                        rows["trtgen"] |= verdict(result.top_logprobs[1], reference)
                        rows["transformers"] = timed(theirs.gaps, case, seconds=seconds)
                    read = model.step_bytes + case.batch * case.position * model.token_bytes
                    rows["floor"] = {"step": read / bandwidth(model.device) * 1e3}
                    for peer in peers:
                        named = {"model": model.name, **case._asdict(), "peer": peer}
                        report.add(TABLE, named | rows[peer])


if __name__ == "__main__":
    main()

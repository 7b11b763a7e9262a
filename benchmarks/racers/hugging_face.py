"""transformers' `generate`."""

import time
from types import SimpleNamespace

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from racers import FED, STEPS, Case, Outcome, Race


class Eager:
    cache = None

    def __init__(self, race: Race) -> None:
        self.race, model = race, race.model
        if not self.cache:  # cuDNN's attention plans for tens of milliseconds at each new length
            torch.backends.cuda.enable_cudnn_sdp(False)
        self.model = AutoModelForCausalLM.from_pretrained(model.source, dtype=model.dtype)
        self.model.generation_config.eos_token_id = None

    def run(self, case: Case) -> Outcome:
        self.model.to(self.race.device)
        return Outcome(self.race.median(lambda: self.gaps(case)), self.logprobs)

    def gaps(self, case: Case) -> list[float]:
        times, prompt = [], torch.tensor([case.prompt] * case.batch, device=self.model.device)

        def watch(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            if tokens.shape[1] == prompt.shape[1]:
                scores[:, FED] = 1e4
            elif tokens.shape[1] == prompt.shape[1] + 1:
                self.logprobs = scores[-1].float().log_softmax(0).cpu().numpy()
            return scores

        self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=STEPS,
            do_sample=False,
            cache_implementation=self.cache,
            logits_processor=[watch],
            streamer=SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=list),
        )
        return np.diff(times[1:]).tolist()  # the prompt comes first


class Static(Eager):
    """On a GPU, transformers compiles the step when the cache is static."""

    cache = "static"

    def __init__(self, race: Race) -> None:
        super().__init__(race)
        self.model.to(race.device)
        for case in race.cases:
            self.gaps(case)

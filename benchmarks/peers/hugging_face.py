"""transformers' `generate`."""

import time
from functools import cached_property
from types import SimpleNamespace

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from harness.steps import FED, STEPS, Case, Outcome, Setup


class Eager:
    cache = None

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        if not self.cache:  # cuDNN's attention plans for tens of milliseconds at each new length
            torch.backends.cuda.enable_cudnn_sdp(False)

    @cached_property
    def model(self) -> PreTrainedModel:
        source, dtype = self.setup.model.source, self.setup.model.dtype
        model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
        model.generation_config.eos_token_id = None
        return model.to(self.setup.model.device)

    def run(self, case: Case) -> Outcome:
        return Outcome(self.setup.repeat(lambda: self.gaps(case)), self.logprobs)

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

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        for case in setup.cases:
            self.gaps(case)

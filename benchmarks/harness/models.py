"""A model as the peers get it, and random prompts for it."""

from typing import NamedTuple

import numpy as np

from harness import Row

NUM_PROMPT_IDS = 200  # Prompts are drawn from the first token ids, which every vocabulary has.
GREEDY = {"temperature": 0, "ignore_eos": True}


class DraftHead(NamedTuple):
    """A head for speculative decoding."""

    method: str  # "dflash", "eagle3" or "mtp".
    folder: str | None  # An MTP layer has none, as it is part of its model's checkpoint.
    num_drafts: int
    adaptive: bool  # trtgen chooses the number of drafts for each step.


class Model(NamedTuple):
    name: str
    source: str  # The checkpoint's folder.
    dtype: str
    device: str
    max_positions: int
    num_parameters: int
    weight_bytes: int
    step_bytes: int  # The bytes of the weights that a step of one token reads.
    token_bytes: int  # The bytes of KV cache for each token.
    sequence_bytes: int  # The bytes of sliding-window blocks or recurrent states for each sequence.
    sliding_window: int | None
    # The settings for trtgen. A default dtype is left out, so that all benchmarks share one engine.
    settings: Row
    config: Row  # The config.json of a model with random weights. It is empty for a real model.
    head: DraftHead | None = None
    adapters: tuple[str, ...] = ()  # The folders of the LoRA adapters that its requests use.
    takes_images: bool = False
    kv_cache_dtype: str | None = None  # "fp8" or "int8". Otherwise the cache has the model's dtype.

    def adapter_for(self, prompt: list[int]) -> int:
        """Spread random prompts over the adapters, in the same way for every peer."""
        return sum(prompt[:16]) % len(self.adapters)


def random_prompt(length: int, seed: int | tuple[int, ...] = 0) -> list[int]:
    return np.random.default_rng(seed).integers(NUM_PROMPT_IDS, size=length).tolist()

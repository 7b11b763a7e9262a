"""A model as the peers get it, and its prompts."""

from typing import NamedTuple

import numpy as np

from harness import Row

PROMPT_IDS = 200  # prompts are drawn from the first ids, which every vocabulary has
GREEDY = {"temperature": 0, "ignore_eos": True}


class Model(NamedTuple):
    name: str
    source: str  # the checkpoint's folder
    dtype: str
    device: str
    positions: int
    parameters: int
    weight_bytes: int
    step_bytes: int  # the weights that one token meets
    token_bytes: int  # in the KV cache
    sequence_bytes: int  # there too, for sliding windows and recurrent states
    window: int | None  # of its sliding layers
    settings: Row  # for trtgen: none if `dtype` is its default, so that one engine serves all
    config: Row  # if its weights are random


def random_prompt(length: int, seed: int | tuple[int, ...] = 0) -> list[int]:
    return np.random.default_rng(seed).integers(PROMPT_IDS, size=length).tolist()

"""A model as the peers get it, and its prompts."""

from typing import NamedTuple

import numpy as np

PROMPT_IDS = 200  # prompts are drawn from the first ids, which every vocabulary has
GREEDY = {"temperature": 0, "ignore_eos": True}


class Model(NamedTuple):
    name: str
    source: str  # the checkpoint's folder
    dtype: str
    device: str
    positions: int
    parameters: int
    token_bytes: int  # in the KV cache
    settings: dict[str, str]  # for trtgen: none if `dtype` is its default, so one engine serves all


def random_prompt(length: int, seed: int | tuple[int, ...] = 0) -> list[int]:
    return np.random.default_rng(seed).integers(PROMPT_IDS, size=length).tolist()

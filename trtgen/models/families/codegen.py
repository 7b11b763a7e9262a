"""CodeGen: GPT-J with one matrix for the queries, keys and values."""

from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from trtgen.models.config import ModelConfig
from trtgen.models.families import gptj


def arrange(name: str, tensor: NDArray[Any], config: ModelConfig) -> NDArray[Any]:
    """Reorder a weight into our layout.

    The QKV matrix has four parts, each with queries, then values, and then keys.
    """
    if ".qkv." in name:
        tensor = tensor.reshape(4, 3, -1).swapaxes(0, 1)[[0, 2, 1]].reshape(tensor.shape)
    return gptj.arrange(name, tensor, config)


FAMILY = replace(
    gptj.FAMILY,
    architectures=("CodeGenForCausalLM",),
    arrange=arrange,
    modules={**gptj.FAMILY.modules, "layers.{}.qkv": ["h.{}.attn.qkv_proj"]},
)

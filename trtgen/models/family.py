"""What a model family tells us about its checkpoints."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from trtgen.errors import TrtgenError
from trtgen.models.spec import Activation, Spec
from trtgen.models.tensors import Readers

Config = Any  # a transformers config, with the defaults of its class filled in

ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True, kw_only=True)
class Family:
    architectures: tuple[str, ...]
    describe: Callable[[Config], Spec]
    dtype: str = "float16"  # the default: the fastest that is safe for this family
    prefixes: tuple[str, ...]  # one of them, or none, stands before the tensor names
    # Our module -> theirs, with {} for the layer. Several of theirs are stacked by rows.
    modules: Mapping[str, list[str]]
    # Brings a tensor, given with our name for it, into our layout.
    arrange: Callable[[str, NDArray[Any], Spec], NDArray[Any]] = lambda name, tensor, spec: tensor
    # Moves maths that a spec lacks into their tensors, given config.json and after any adapter.
    fold: Callable[[Readers, dict[str, Any]], Readers] = lambda stored, config: stored
    fan_in_fan_out: bool = False  # the layers store their matrices as [in, out]
    other_modules: tuple[str, ...] = ()  # those that have no part in generating text

    def bare(self, name: str) -> str:
        """One of their names, without its prefix."""
        return min((name.removeprefix(prefix) for prefix in self.prefixes), key=len)

    def stored_names(self, name: str) -> list[str]:
        """Their names, without the prefix, for the weight that we call `name`."""
        module, kind = name.rsplit(".", 1)
        layer, template = re.findall(r"\d+", module), re.sub(r"\d+", "{}", module)
        return [f"{theirs.format(*layer)}.{kind}" for theirs in self.modules[template]]


def split_heads(name: str, tensor: NDArray[Any], spec: Spec) -> NDArray[Any]:
    """An `arrange` for checkpoints in which each head has its query, key and value together."""
    if ".qkv." not in name or spec.kv_heads != spec.heads:
        return tensor
    return tensor.reshape(spec.heads, 3, -1).swapaxes(0, 1).reshape(tensor.shape)


def usual_fields(config: Config) -> dict[str, Any]:
    """The fields of a spec that most configs give under the same names."""
    heads, layers = config.num_attention_heads, config.num_hidden_layers
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return {
        "vocabulary": config.vocab_size,
        "max_positions": _max_positions(config),
        "layers": layers,
        "hidden": config.hidden_size,
        "heads": heads,
        "kv_heads": getattr(config, "num_key_value_heads", heads),
        "head_dim": head_dim,
        "attention_scales": [head_dim**-0.5] * layers,
        "tied": config.tie_word_embeddings,
    }


def _max_positions(config: Config) -> int:
    """YaRN extends the trained context by its factor, whether or not the config's limit says so."""
    limit: int = config.max_position_embeddings
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("full_attention", rope)
    if rope.get("rope_type") != "yarn" or not rope.get("factor"):
        return limit
    return max(limit, int(rope.get("original_max_position_embeddings", limit) * rope["factor"]))


def sliding_fields(config: Config) -> dict[str, Any]:
    """A sliding window holds for all layers, unless the config gives each a type."""
    if config.sliding_window is None:
        return {}
    types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if not set(types) <= {"sliding_attention", "full_attention"}:
        raise unsupported("layer_types", types)
    layers = [index for index, kind in enumerate(types) if kind == "sliding_attention"]
    return {"sliding_window": config.sliding_window, "sliding_layers": layers}


def unsupported(field: str, value: object) -> TrtgenError:
    return TrtgenError(
        f"The checkpoint's config.json sets {field} to {value!r}. "
        "That changes the model's maths in a way that trtgen does not implement."
    )


def refuse(config: Config, *fields: str) -> None:
    """Refuse a config that turns on any of `fields`."""
    for field in fields:
        if value := getattr(config, field, None):
            raise unsupported(field, value)


def activation(config: Config, field: str) -> Activation:
    name = getattr(config, field)
    if name not in ACTIVATIONS:
        raise unsupported(field, name)
    return ACTIVATIONS[name]

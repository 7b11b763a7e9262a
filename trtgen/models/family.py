"""What a model family tells us about its checkpoints."""

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from trtgen.errors import TrtgenError
from trtgen.models.config import Activation, Experts, ModelConfig
from trtgen.models.tensors import Readers

HfConfig = Any  # a transformers config, with the defaults of its class filled in
# Our module -> theirs, with {} for the layer. Several of theirs are stacked by rows, and with a *
# that is done for each expert in turn. A key that ends in .weight or .bias maps whole tensor names.
Names = Mapping[str, list[str]]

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
    describe: Callable[[HfConfig], ModelConfig]
    layer_fields: tuple[str, ...] = ()  # those that it follows in a config's `per_layer_config`
    dtype: str = "float16"  # the default: the fastest that is safe for this family
    prefixes: tuple[str, ...]  # one of them, or none, stands before the tensor names
    modules: Names
    of_layer: Callable[[ModelConfig], Names] = (
        lambda layer: {}
    )  # what differs in a layer with this spec
    other_layouts: tuple[Names, ...] = ()  # what some checkpoints have instead
    # Brings a tensor, given with our name for it, into our layout. A matrix that arrives as
    # [out, in] may be quantized, so only whole rows of it may move.
    arrange: Callable[[str, NDArray[Any], ModelConfig], NDArray[Any]] = (
        lambda name, tensor, config: tensor
    )
    # Moves maths that a spec lacks into their tensors, given config.json and after any adapter.
    fold: Callable[[Readers, dict[str, Any]], Readers] = lambda stored, hf_config: stored
    fan_in_fan_out: bool = False  # the layers store their matrices as [in, out]
    other_modules: tuple[str, ...] = ()  # those that have no part in generating text

    def bare(self, name: str) -> str:
        """One of their names, without its prefix."""
        return min((name.removeprefix(prefix) for prefix in self.prefixes), key=len)

    def stored_names(
        self, name: str, config: ModelConfig | None = None, stored: Container[str] = ()
    ) -> list[str]:
        """Their names, without the prefix, for the weight that we call `name`.

        A layer's weights need the `spec`. The layout is the first with the most names in `stored`.
        """
        layer, weight = re.findall(r"\d+", name), re.sub(r"\d+", "{}", name)
        own = self.of_layer(config.layer(int(layer[0]))) if config and layer else {}
        experts = config.experts.count if config and config.experts else 0
        module, kind = weight.rsplit(".", 1)

        def names(layout: Names) -> list[str]:
            theirs = layout.get(weight) or [f"{each}.{kind}" for each in layout.get(module, ())]
            copies = range(experts if any("*" in each for each in theirs) else 1)
            return [each.format(*layer).replace("*", str(n)) for n in copies for each in theirs]

        layouts = filter(None, map(names, ({**self.modules, **own}, *self.other_layouts)))
        return max(layouts, key=lambda layout: sum(each in stored for each in layout))


def in_layer(names: Names) -> Names:
    """The same names, for what lies in `layers.{}` on both sides."""
    return {f"layers.{{}}.{ours}": [f"layers.{{}}.{n}" for n in names[ours]] for ours in names}


def stack_experts(name: str, tensor: NDArray[Any], config: ModelConfig) -> NDArray[Any]:
    """An `arrange` for checkpoints that may hold all experts as [experts, out, in]."""
    return tensor.reshape(-1, tensor.shape[-1]) if tensor.ndim == 3 else tensor


def split_heads(name: str, tensor: NDArray[Any], config: ModelConfig) -> NDArray[Any]:
    """An `arrange` for checkpoints in which each head has its query, key and value together."""
    if ".qkv." not in name or config.kv_heads != config.heads:
        return tensor
    return tensor.reshape(config.heads, 3, -1).swapaxes(0, 1).reshape(tensor.shape)


def usual_fields(hf_config: HfConfig) -> dict[str, Any]:
    """The fields of a spec that most configs give under the same names."""
    heads, layers = hf_config.num_attention_heads, hf_config.num_hidden_layers
    head_dim = getattr(hf_config, "head_dim", None) or hf_config.hidden_size // heads
    return {
        "vocabulary": hf_config.vocab_size,
        "max_positions": _max_positions(hf_config),
        "layers": layers,
        "hidden": hf_config.hidden_size,
        "heads": heads,
        "kv_heads": getattr(hf_config, "num_key_value_heads", heads),
        "head_dim": head_dim,
        "attention_scales": [head_dim**-0.5] * layers,
        "tied": getattr(hf_config, "tie_word_embeddings", False),
    }


def _max_positions(hf_config: HfConfig) -> int:
    """YaRN extends the trained context by its factor, whether or not the config's limit says so."""
    limit: int = hf_config.max_position_embeddings
    rope = getattr(hf_config, "rope_parameters", None) or {}
    rope = rope.get("full_attention", rope)
    if rope.get("rope_type") != "yarn" or not rope.get("factor"):
        return limit
    return max(limit, int(rope.get("original_max_position_embeddings", limit) * rope["factor"]))


def sliding_fields(hf_config: HfConfig) -> dict[str, Any]:
    """A sliding window holds for all layers, unless the config gives each a type."""
    if hf_config.sliding_window is None:
        return {}
    types = (
        getattr(hf_config, "layer_types", None)
        or ["sliding_attention"] * hf_config.num_hidden_layers
    )
    if not set(types) <= {"sliding_attention", "full_attention"}:
        raise unsupported("layer_types", types)
    layers = [index for index, kind in enumerate(types) if kind == "sliding_attention"]
    return {"sliding_window": hf_config.sliding_window, "sliding_layers": layers}


def with_layers(config: ModelConfig, **fields: list[Any]) -> ModelConfig:
    """The spec with a value of these fields for each layer."""
    differing = {name: values for name, values in fields.items() if len(set(values)) > 1}
    first = {name: values[0] for name, values in fields.items()}
    return replace(config, by_layer=config.by_layer | differing, **first)


def experts_of(hf_config: HfConfig, chosen: str = "num_experts_per_tok", **fields: Any) -> Experts:
    if getattr(hf_config, chosen) not in range(1, (hf_config.num_experts or 0) + 1):
        raise unsupported(chosen, getattr(hf_config, chosen))
    return Experts(count=hf_config.num_experts, chosen=getattr(hf_config, chosen), **fields)


def unsupported(field: str, value: object) -> TrtgenError:
    return TrtgenError(
        f"The checkpoint's config.json sets {field} to {value!r}. "
        "That changes the model's maths in a way that trtgen does not implement."
    )


def refuse(hf_config: HfConfig, *fields: str) -> None:
    """Refuse a config that turns on any of `fields`."""
    for field in fields:
        if value := getattr(hf_config, field, None):
            raise unsupported(field, value)


def require(hf_config: HfConfig, field: str, *values: object) -> None:
    """Refuse a config that gives `field` any other value."""
    if (value := getattr(hf_config, field, values[0])) not in values:
        raise unsupported(field, value)


def activation(hf_config: HfConfig, field: str) -> Activation:
    name = getattr(hf_config, field)
    if name not in ACTIVATIONS:
        raise unsupported(field, name)
    return ACTIVATIONS[name]

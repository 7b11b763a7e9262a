"""What a model family tells us about its checkpoints."""

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from trtgen.errors import TrtgenError
from trtgen.models.spec import Activation, Experts, Spec
from trtgen.models.tensors import Readers

Config = Any  # a transformers config, with the defaults of its class filled in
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
    describe: Callable[[Config], Spec]
    layer_fields: tuple[str, ...] = ()  # those that it follows in a config's `per_layer_config`
    dtype: str = "float16"  # the default: the fastest that is safe for this family
    prefixes: tuple[str, ...]  # one of them, or none, stands before the tensor names
    modules: Names
    of_layer: Callable[[Spec], Names] = lambda layer: {}  # what differs in a layer with this spec
    other_layouts: tuple[Names, ...] = ()  # what some checkpoints have instead
    # Brings a tensor, given with our name for it, into our layout. A matrix that arrives as
    # [out, in] may be quantized, so only whole rows of it may move.
    arrange: Callable[[str, NDArray[Any], Spec], NDArray[Any]] = lambda name, tensor, spec: tensor
    # Moves maths that a spec lacks into their tensors, given config.json and after any adapter.
    fold: Callable[[Readers, dict[str, Any]], Readers] = lambda stored, config: stored
    fan_in_fan_out: bool = False  # the layers store their matrices as [in, out]
    other_modules: tuple[str, ...] = ()  # those that have no part in generating text

    def bare(self, name: str) -> str:
        """One of their names, without its prefix."""
        return min((name.removeprefix(prefix) for prefix in self.prefixes), key=len)

    def stored_names(
        self, name: str, spec: Spec | None = None, stored: Container[str] = ()
    ) -> list[str]:
        """Their names, without the prefix, for the weight that we call `name`.

        A layer's weights need the `spec`. The layout is the first with the most names in `stored`.
        """
        layer, weight = re.findall(r"\d+", name), re.sub(r"\d+", "{}", name)
        own = self.of_layer(spec.layer(int(layer[0]))) if spec and layer else {}
        experts = spec.experts.count if spec and spec.experts else 0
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


def stack_experts(name: str, tensor: NDArray[Any], spec: Spec) -> NDArray[Any]:
    """An `arrange` for checkpoints that may hold all experts as [experts, out, in]."""
    return tensor.reshape(-1, tensor.shape[-1]) if tensor.ndim == 3 else tensor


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


def with_layers(spec: Spec, **fields: list[Any]) -> Spec:
    """The spec with a value of these fields for each layer."""
    differing = {name: values for name, values in fields.items() if len(set(values)) > 1}
    first = {name: values[0] for name, values in fields.items()}
    return replace(spec, by_layer=spec.by_layer | differing, **first)


def experts_of(config: Config, chosen: str = "num_experts_per_tok", **fields: Any) -> Experts:
    if getattr(config, chosen) not in range(1, (config.num_experts or 0) + 1):
        raise unsupported(chosen, getattr(config, chosen))
    return Experts(count=config.num_experts, chosen=getattr(config, chosen), **fields)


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


def require(config: Config, field: str, *values: object) -> None:
    """Refuse a config that gives `field` any other value."""
    if (value := getattr(config, field, values[0])) not in values:
        raise unsupported(field, value)


def activation(config: Config, field: str) -> Activation:
    name = getattr(config, field)
    if name not in ACTIVATIONS:
        raise unsupported(field, name)
    return ACTIVATIONS[name]

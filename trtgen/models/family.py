"""`Family`, which maps one architecture's checkpoints to our config and weights, and its helpers.

docs/contributing/adding-a-family.md shows how to write a family.
"""

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from trtgen.errors import TrtgenError
from trtgen.models.config import Activation, Experts, ModelConfig
from trtgen.models.tensors import Readers

HfConfig = Any  # A transformers config, with the defaults of its class filled in.
# For each of our modules, the checkpoint's modules, which are stacked by rows. "{}" stands for the
# layer's index, and "*" for each expert's index in turn. A key that ends in ".weight" or ".bias"
# maps whole tensor names.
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
    architectures: tuple[str, ...]  # The class names that config.json may list.
    describe: Callable[[HfConfig], ModelConfig]
    layer_fields: tuple[str, ...] = ()  # The fields of `per_layer_config` that `describe` follows.
    dtype: str = "float16"  # The default dtype, which is the fastest that is safe for the family.
    prefixes: tuple[str, ...]  # A stored tensor's name may start with one of these.
    modules: Names
    # Given one layer's config, returns the names that differ from `modules` in that layer.
    of_layer: Callable[[ModelConfig], Names] = lambda layer: {}
    other_layouts: tuple[Names, ...] = ()  # The other names that some checkpoints have.
    # Given our name for a weight and its stacked tensors, returns it in our layout. A matrix that
    # is stored as [out, in] may be quantized, so only its whole rows may move. `update_weights`
    # passes torch tensors too, so this may use only what both libraries have.
    arrange: Callable[[str, NDArray[Any], ModelConfig], NDArray[Any]] = (
        lambda name, tensor, config: tensor
    )
    # Folds arithmetic that `ModelConfig` cannot express into the stored tensors. It gets them after
    # any adapter is merged, with the content of config.json.
    fold: Callable[[Readers, dict[str, Any]], Readers] = lambda stored, hf_config: stored
    folded: tuple[str, ...] = ()  # The tensors whose values `fold` changes or uses.
    fan_in_fan_out: bool = False  # The layers store their matrices as [in, out].
    other_modules: tuple[str, ...] = ()  # The modules that generating text does not use.

    def bare(self, name: str) -> str:
        """Remove the longest matching prefix from a stored name."""
        return min((name.removeprefix(prefix) for prefix in self.prefixes), key=len)

    def stored_names(
        self, name: str, config: ModelConfig | None = None, stored: Container[str] = ()
    ) -> list[str]:
        """Return the checkpoint's names, without prefix, for the tensors of one of our weights.

        A layer's weights need `config`. Of several layouts, the first with the most names in
        `stored` is used.
        """
        layer_indices = re.findall(r"\d+", name)  # One index, or none.
        weight = re.sub(r"\d+", "{}", name)
        module, kind = weight.rsplit(".", 1)
        num_experts = config.experts.count if config and config.experts else 0
        usual_layout = dict(self.modules)
        if config and layer_indices:
            usual_layout |= self.of_layer(config.layer(int(layer_indices[0])))

        def names_in(layout: Names) -> list[str]:
            patterns = layout.get(weight) or [f"{each}.{kind}" for each in layout.get(module, ())]
            names = [pattern.format(*layer_indices) for pattern in patterns]
            if not any("*" in each for each in names):
                return names
            return [each.replace("*", str(index)) for index in range(num_experts) for each in names]

        candidates = filter(None, map(names_in, (usual_layout, *self.other_layouts)))
        return max(candidates, key=lambda names: sum(each in stored for each in names))


def in_layer(names: Names) -> Names:
    """Put "layers.{}." before our names and before the checkpoint's."""
    prefix = "layers.{}."
    return {prefix + ours: [prefix + name for name in theirs] for ours, theirs in names.items()}


def require_shape(tensor: NDArray[Any], *sizes: int | None) -> None:
    """Raise ValueError unless the tensor has these sizes, where None allows any.

    A reshape needs this check first, as it would also take the axes in another order.
    """
    fits = all(size in (None, found) for size, found in zip(sizes, tensor.shape, strict=False))
    if not fits or tensor.ndim != len(sizes):
        raise ValueError(f"It cannot have the shape {list(tensor.shape)}.")


def stack_experts(name: str, tensor: NDArray[Any], config: ModelConfig) -> NDArray[Any]:
    """An `arrange` for checkpoints that may hold all experts as [experts, out, in]."""
    if tensor.ndim != 3 or not config.experts:
        return tensor
    require_shape(tensor, config.experts.count, None, None)
    return tensor.reshape(-1, tensor.shape[-1])


def split_heads(name: str, tensor: NDArray[Any], config: ModelConfig) -> NDArray[Any]:
    """An `arrange` for checkpoints in which each head has its query, key and value together."""
    if ".qkv." not in name or config.kv_heads != config.heads:
        return tensor
    return tensor.reshape(config.heads, 3, -1).swapaxes(0, 1).reshape(tensor.shape)


def usual_fields(hf_config: HfConfig) -> dict[str, Any]:
    """Read the `ModelConfig` fields that most configs give under the same names."""
    heads = hf_config.num_attention_heads
    layers = hf_config.num_hidden_layers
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
    """Read the sliding window. It holds for all layers, unless the config has `layer_types`."""
    if hf_config.sliding_window is None:
        return {}
    all_sliding = ["sliding_attention"] * hf_config.num_hidden_layers
    types = getattr(hf_config, "layer_types", None) or all_sliding
    if not set(types) <= {"sliding_attention", "full_attention"}:
        raise unsupported("layer_types", types)
    layers = [index for index, kind in enumerate(types) if kind == "sliding_attention"]
    return {"sliding_window": hf_config.sliding_window, "sliding_layers": layers}


def with_layers(config: ModelConfig, **fields: list[Any]) -> ModelConfig:
    """Set fields of the config from lists that have a value for each layer."""
    differing = {name: values for name, values in fields.items() if len(set(values)) > 1}
    first = {name: values[0] for name, values in fields.items()}
    return replace(config, by_layer=config.by_layer | differing, **first)


def experts_of(hf_config: HfConfig, chosen: str = "num_experts_per_tok", **fields: Any) -> Experts:
    """Read the MoE settings. `chosen` names the config's field for the k of top-k."""
    top_k = getattr(hf_config, chosen)
    if top_k not in range(1, (hf_config.num_experts or 0) + 1):
        raise unsupported(chosen, top_k)
    return Experts(count=hf_config.num_experts, chosen=top_k, **fields)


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
    """Refuse a config in which `field` has none of these values. It may be absent."""
    value = getattr(hf_config, field, values[0])
    if value not in values:
        raise unsupported(field, value)


def activation(hf_config: HfConfig, field: str) -> Activation:
    name = getattr(hf_config, field)
    if name not in ACTIVATIONS:
        raise unsupported(field, name)
    return ACTIVATIONS[name]

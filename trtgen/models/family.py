"""What a model family tells us about its checkpoints."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from trtgen.errors import TrtgenError
from trtgen.models.spec import Activation, Spec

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
    prefix: str  # some checkpoints put it before their tensor names and some do not
    # Our module -> theirs, with {} for the layer. Several of theirs are stacked by rows.
    modules: Mapping[str, list[str]]
    # Brings a tensor, given with our name for it, into our layout.
    arrange: Callable[[str, NDArray[Any], Spec], NDArray[Any]] = lambda name, tensor, spec: tensor

    def stored_names(self, name: str) -> list[str]:
        """Their names, without the prefix, for the weight that we call `name`."""
        module, kind = name.rsplit(".", 1)
        layer, template = re.findall(r"\d+", module), re.sub(r"\d+", "{}", module)
        return [f"{theirs.format(*layer)}.{kind}" for theirs in self.modules[template]]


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

"""What a format tells us about its checkpoints."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from trtgen.errors import TrtgenError
from trtgen.models.quantized.arrays import Bytes
from trtgen.models.quantized.packed import Packed

Settings = Mapping[str, Any]  # a config's quantization_config
Parts = Mapping[str, NDArray[Any]]  # the tensors of one module, by the last part of their names

INSTEAD = (
    "Use the unquantized original, or a checkpoint in AWQ, GPTQ, FP8, MXFP4 or compressed-tensors "
    "(W4A16, W8A16, W8A8, FP8 or MXFP4)."
)


@dataclass(frozen=True, kw_only=True)
class Format:
    check: Callable[[Settings], None]  # refuses the variants that we would get wrong
    marks: tuple[str, ...]  # a module with one of these tensors is quantized
    outline: Callable[[Parts, Settings], Packed]  # of the codes it reads only the size
    codes: Callable[[Parts], Bytes]
    by_output: bool = False  # rows are outputs, even where the layer's own matrix is [in, out]


def refusal(what: str) -> TrtgenError:
    return TrtgenError(
        f"The checkpoint is quantized with {what}, which trtgen does not read. {INSTEAD}"
    )


def require(settings: Settings, field: str, allowed: Container[Any]) -> None:
    """Refuse any other value of a field. Names are compared in lower case."""
    value = settings.get(field)
    if (value.lower() if isinstance(value, str) else value or None) not in allowed:
        raise refusal(f"{field}={value!r:.80}")


def forbid(settings: Settings, *fields: str) -> None:
    for field in fields:
        require(settings, field, [None])

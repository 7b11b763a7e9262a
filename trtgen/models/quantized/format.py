"""`Format`, the interface of a quantization format, and helpers for refusing its variants."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from trtgen.errors import TrtgenError
from trtgen.models.quantized.arrays import Bytes
from trtgen.models.quantized.packed import Packed

Settings = Mapping[str, Any]  # A config's quantization_config.
Parts = Mapping[str, NDArray[Any]]  # The tensors of one module, by the last part of their names.

INSTEAD = (
    "Use the unquantized original, or a checkpoint in AWQ, GPTQ, AutoRound, FP8, NVFP4, MXFP4 or "
    "compressed-tensors (W4A16, W8A16 or W8A8)."
)


@dataclass(frozen=True, kw_only=True)
class Format:
    check: Callable[[Settings], None]  # This refuses the variants that we would get wrong.
    marks: tuple[str, ...]  # A module with one of these tensors is quantized.
    outline: Callable[[Parts, Settings], Packed]  # This reads everything but the codes.
    codes: Callable[[Parts], Bytes]  # This reads the codes, in the layout of `Packed`.
    # True if the rows that it reads are outputs even where the model stores a matrix as [in, out].
    by_output: bool = False
    # Tells whether each expert's tensors must be transposed before they are read.
    has_transposed_experts: Callable[[Parts], bool] = lambda parts: False
    # Tells whether the checkpoint was made to run with activations of its weights' 8-bit type.
    declares_8_bit_activations: Callable[[Settings], bool] = lambda settings: False


def refusal(what: str) -> TrtgenError:
    return TrtgenError(
        f"The checkpoint is quantized with {what}, which trtgen does not read. {INSTEAD}"
    )


def require(settings: Settings, field: str, allowed: Container[Any]) -> None:
    """Refuse a value that is not allowed. Text is compared in lower case, and false is None."""
    value = settings.get(field)
    normalized = value.lower() if isinstance(value, str) else value or None
    if normalized not in allowed:
        raise refusal(f"{field}={value!r:.80}")


def forbid(settings: Settings, *fields: str) -> None:
    for field in fields:
        require(settings, field, [None])

"""The inputs and outputs of a user's export. Its KV cache grows from a past to a present."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from trtgen.backends.tensors import DYNAMIC, Profile, Size, Tensor
from trtgen.errors import TrtgenError
from trtgen.graph.builder import DTYPES, DType

IDS = "input_ids"
MASK = "attention_mask"
POSITIONS = "position_ids"
LOGITS = "logits"
BRANCH = "use_cache_branch"  # A merged decoder has it. The branch with a past serves every step.
WAY_OUT = (
    "Export it with `optimum-cli export onnx --task text-generation-with-past`, "
    "or give trtgen the checkpoint instead."
)


class Shape(NamedTuple):
    """One fixed size that an export runs in. The past and the new tokens fill the window."""

    rows: int
    tokens: int
    window: int
    masks_past: bool = True  # Otherwise the mask covers only the new tokens.

    def __str__(self) -> str:
        return f"{self.rows}x{self.tokens}-window{self.window}"

    @property
    def past(self) -> int:
        return self.window - self.tokens


class Past(NamedTuple):
    """A cache tensor. Whatever its axes are, they fold to [outer, rows, inner, time, width]."""

    name: str
    present: str  # The name of the output that extends this input.
    dtype: DType
    size: Size
    outer: int  # The product of the axes before the batch's axis.
    inner: int  # The product of the axes between those of the batch and of time, such as heads.
    width: int  # The product of the axes after that of time.

    def sized(self, rows: int, time: int) -> Size:
        """Fill in the dynamic axes. If there is only one, it is time."""
        dynamic = [rows, time][-self.size.count(DYNAMIC) :]
        return tuple(dynamic.pop(0) if n == DYNAMIC else n for n in self.size)


class CannotDrive(TrtgenError):
    """An export cannot run in this mode, or at all. `way_out` tells the user what to do."""

    def __init__(self, reason: str, way_out: str = WAY_OUT) -> None:
        super().__init__(reason, way_out)
        self.reason = reason
        self.way_out = way_out

    def __str__(self) -> str:
        return f"trtgen cannot drive this export: {self.reason}. {self.way_out}"


class Signature:
    """An export's inputs and outputs. The constructor refuses those that we cannot fill or read."""

    def __init__(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        self.inputs = inputs
        self.outputs = outputs
        optional_inputs = [name for name in (POSITIONS, MASK) if name in inputs]
        for name in (IDS, *optional_inputs):
            if name not in inputs or len(inputs[name].size) != 2:
                raise CannotDrive(f"it needs an input {name} of [batch, tokens]")
            if name != MASK and inputs[name].dtype not in ("int32", "int64"):
                raise CannotDrive(f"{name} is {inputs[name].dtype}, not int32 or int64")
        logits = outputs.get(LOGITS)
        if logits is None or len(logits.size) not in (2, 3) or logits.size[-1] == DYNAMIC:
            raise CannotDrive(f"it needs an output {LOGITS} whose last axis has a fixed size")
        if logits.dtype not in DTYPES.values():
            raise CannotDrive(f"its logits are {logits.dtype}, not one of {', '.join(DTYPES)}")
        self.vocabulary = logits.size[-1]
        # Without every token's logits, the last real token of a padded chunk has none.
        self.takes_chunks = len(logits.size) == 3 and logits.size[1] != 1

        if BRANCH in inputs:  # TensorRT-RTX 1.6 gets the shapes inside such a branch wrong.
            raise CannotDrive(
                f"it is an engine that still has the operator If, for {BRANCH}",
                "Give trtgen its ONNX file, from which it builds only the branch with a past.",
            )
        names = [name for name in inputs if name not in (IDS, MASK, POSITIONS)]
        if not names:
            raise CannotDrive("it has no input for a past")
        self.pasts = [self._past(name, is_only_past=len(names) == 1) for name in names]
        self.takes_batches = all(past.size.count(DYNAMIC) == 2 for past in self.pasts)

    @property
    def position_bytes(self) -> int:
        """Return the bytes that one token takes in the KV cache."""
        return sum(p.outer * p.inner * p.width * p.dtype.itemsize for p in self.pasts)

    @property
    def max_layers(self) -> int:
        """Bound the number of layers. A stacked past has them on one of its first two axes."""
        return len(self.pasts) if len(self.pasts) > 1 else max(1, *self.pasts[0].size[:2])

    @property
    def widest_profile(self) -> Profile:
        """Return the limits of the graph itself, before any profile narrows them."""
        return {
            name: (
                tuple(max(n, 0) for n in size),
                tuple(2**31 if n == DYNAMIC else n for n in size),
            )
            for name, (_, size) in self.inputs.items()
        }

    def input_shapes(self, shape: Shape) -> dict[str, Size]:
        rows, tokens, window, masks_past = shape
        sizes: dict[str, Size] = {IDS: (rows, tokens), POSITIONS: (rows, tokens)}
        sizes[MASK] = rows, window if masks_past else tokens
        sizes = {name: size for name, size in sizes.items() if name in self.inputs}
        sizes |= {past.name: past.sized(rows, shape.past) for past in self.pasts}
        return sizes

    def can_mask_the_past(self, profiles: list[Profile]) -> bool:
        """Tell whether some profile lets the mask grow as long as the past."""
        past = self.pasts[0]
        time_axis = max(axis for axis, n in enumerate(past.size) if n == DYNAMIC)
        if MASK not in self.inputs:
            return True
        for profile in profiles:
            _, largest_mask = profile[MASK]
            _, largest_past = profile[past.name]
            if largest_mask[1] >= largest_past[time_axis]:
                return True
        return False

    def find_profile(self, shape: Shape, profiles: list[Profile]) -> int | None:
        """Return the index of the first optimization profile that allows this shape."""
        sizes = self.input_shapes(shape)
        for index, profile in enumerate(profiles):
            axes = (
                axis for name in sizes for axis in zip(sizes[name], *profile[name], strict=True)
            )
            if all(least <= n <= most for n, least, most in axes):
                return index
        return None

    def output_shapes(self, shape: Shape) -> dict[str, Size]:
        rows, tokens, window, _ = shape
        has_token_axis = len(self.outputs[LOGITS].size) == 3
        logits = (rows, tokens, self.vocabulary) if has_token_axis else (rows, self.vocabulary)
        return {past.present: past.sized(rows, window) for past in self.pasts} | {LOGITS: logits}

    def check_outputs(self, shape: Shape, sizes: Mapping[str, Size]) -> None:
        for name, size in self.output_shapes(shape).items():
            if sizes[name] != size:
                raise CannotDrive(
                    f"for a past of {shape.past} and {shape.tokens} new tokens, {name} is "
                    f"{list(sizes[name])} and not {list(size)}"
                )

    def _past(self, name: str, is_only_past: bool) -> Past:
        """Pair a past with its present, and find its axes."""
        dtype, size = self.inputs[name]
        others = [output for output in self.outputs if output != LOGITS]
        guesses = [name.replace("past_key_values", "present"), name.replace("past", "present")]
        if is_only_past and len(others) == 1:
            guesses += others
        present = next((guess for guess in guesses if guess in others), None)
        if present is None or self.outputs[present].dtype != dtype:
            raise CannotDrive(f"its input {name} is not a past with a matching present")
        dynamic = [axis for axis, n in enumerate(size) if n == DYNAMIC]
        if len(dynamic) not in (1, 2):
            raise CannotDrive(
                f"{name} is {list(size)}, where -1 is a dynamic axis. It needs one for time, and "
                "may have one before that for the batch"
            )
        batch, time = dynamic if len(dynamic) == 2 else (-1, *dynamic)
        return Past(
            name=name,
            present=present,
            dtype=dtype,
            size=size,
            outer=math.prod(size[: max(batch, 0)]),
            inner=math.prod(size[batch + 1 : time]),
            width=math.prod(size[time + 1 :]),
        )

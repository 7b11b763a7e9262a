"""A user's own export: its files, its tokenizer and its limits."""

import os
from bisect import bisect_left
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from trtgen.backends import tensorrt
from trtgen.backends.tensors import DYNAMIC, Profile, Tensor
from trtgen.errors import ArgumentError, TrtgenError, whole_number
from trtgen.exports.merged import take_the_past_branch
from trtgen.exports.shapes import PADDED, ExactShapes, Mode, Shapes
from trtgen.exports.signature import MASK, POSITIONS, CannotDrive, Shape, Signature
from trtgen.models.conventions import conventions_of, read_configs
from trtgen.models.digests import digest
from trtgen.models.source import SMALL_FILES, locate
from trtgen.models.tokenizer import load_tokenizer

SUFFIXES = (".onnx", ".engine", ".plan", ".trt")
DEFAULT_CONTEXT, DEFAULT_BATCH, LONGEST_CHUNK = 4096, 4, 128
EXACT_CONTEXT = 1024  # a lower default, as a GPU captures each length at every load
POSITION_LIMITS = "n_positions", "max_position_embeddings", "original_max_position_embeddings"


def is_export(model: object) -> bool:
    if isinstance(model, str | os.PathLike):
        return Path(model).suffix.lower() in SUFFIXES and not os.path.isdir(model)  # noqa: PTH112
    return hasattr(model, "create_execution_context")


class Export:
    """`model` is an ONNX file, a plan file or an ICudaEngine. The rest is as in Generator."""

    def __init__(
        self, model: Any, tokenizer: Any, max_context: int | None, max_batch: int | None
    ) -> None:
        is_file = isinstance(model, str | os.PathLike)
        self.path = Path(model).expanduser().absolute() if is_file else None
        self.engine: Any = None if is_file else model
        if self.path and not self.path.is_file():
            raise TrtgenError(f"There is no file {self.path}.")
        self.files = [self.path] if self.path else []  # all that the model is read from
        is_onnx = self.path and self.path.suffix.lower() == ".onnx"
        if not is_onnx:
            tensorrt.select_for(self.path or self.engine)
        self.flags: dict[str, NDArray[np.bool_]] = {}  # inputs of the file that `onnx` leaves out
        self.onnx = self._read_onnx(*self.files) if is_onnx else None  # its signature

        folders = [self.path.parent] if self.path else []
        if folders and folders[0].name == "onnx":  # as on the hub, inside the checkpoint's folder
            folders.append(folders[0].parent)
        if isinstance(tokenizer, str | os.PathLike):
            folders.append(locate(os.fspath(tokenizer), SMALL_FILES))
            tokenizer = load_tokenizer(folders[-1])
        elif tokenizer is None:
            tokenizer = next(filter(None, map(load_tokenizer, folders)), None)
        elif not hasattr(tokenizer, "backend_tokenizer"):
            raise ArgumentError(
                "tokenizer must be a hub id, a folder or a transformers tokenizer, "
                f"not {tokenizer!r:.80}."
            )
        configs = next(filter(None, map(read_configs, folders)), [])
        self.conventions = conventions_of(str(self.path or "The engine"), tokenizer, configs)

        config = configs[0] if configs else {}
        self._limit = _least(config, *POSITION_LIMITS)
        slides = config.get("use_sliding_window", True)
        self._window = _least(config, "sliding_window") if slides else None
        self._context, self._batch = max_context, max_batch and int(max_batch)
        if max_context is not None:
            self._context = whole_number("For this model, max_context", max_context, 2, self._limit)
        elif self.onnx and not (self._limit or self._window):
            raise TrtgenError(
                f"No config.json beside {self.path} or its tokenizer says how many positions the "
                "model has. Give max_context."
            )

    def _read_onnx(self, path: Path) -> Signature:
        try:
            graph = onnx.load(path, load_external_data=False).graph
        except Exception as error:  # protobuf's own classes, among others
            raise TrtgenError(f"{path} is not a whole ONNX file: {error}") from error
        self.flags = take_the_past_branch(graph)
        entries = (entry for weight in graph.initializer for entry in weight.external_data)
        self.files += sorted({path.parent / e.value for e in entries if e.key == "location"})
        if missing := next((file for file in self.files if not file.exists()), None):
            raise TrtgenError(f"{path} keeps weights in {missing}, which is missing.")
        weights = {weight.name for weight in graph.initializer}
        inputs = {x.name: _tensor(x) for x in graph.input if x.name not in weights}
        return Signature(inputs, {x.name: _tensor(x) for x in graph.output})

    @cached_property
    def identity(self) -> bytes:
        """Of its files' content."""
        return repr([digest(file) for file in self.files]).encode()

    def __repr__(self) -> str:
        return f"Export({self.path}, max_context={self._context}, max_batch={self._batch})"

    def shapes(self, signature: Signature, profiles: list[Profile], mode: Mode = PADDED) -> Shapes:
        """For the limits that were asked for, or else the widest that the profiles allow."""
        if mode.masks_past and not signature.can_mask_the_past(profiles):
            raise CannotDrive(f"its {MASK} is shorter than its past")
        if mode.exact:
            return self._exact_shapes(signature, profiles, mode)
        if missing := next((n for n in (MASK, POSITIONS) if n not in signature.inputs), None):
            raise CannotDrive(f"it has no input {missing}")
        if self._context and self._window and self._context > self._window:
            raise CannotDrive("its sliding window would count the padding")

        def fit(*shapes: Shape) -> bool:
            return all(signature.find_profile(shape, profiles) is not None for shape in shapes)

        lengths = range(self._default_context(DEFAULT_CONTEXT), 1, -1)
        context = self._context or next((n for n in lengths if fit(Shape(1, 1, n))), 2)
        batches = range(DEFAULT_BATCH if signature.takes_batches else 1, 0, -1)
        batch = self._batch or next((n for n in batches if fit(*Shapes(n, context, 1).decodes)), 1)
        if batch > 1 and not signature.takes_batches:
            raise CannotDrive("its past has no dynamic batch axis", "Use max_batch=1.")

        for chunk in range(min(LONGEST_CHUNK, context - 1) if signature.takes_chunks else 1, 0, -1):
            if fit(*(shapes := Shapes(batch, context, chunk)).prefills):
                break
        if needed := next((shape for shape in shapes.all if not fit(shape)), None):
            raise _no_profile(signature, needed)
        return shapes

    def _exact_shapes(self, signature: Signature, profiles: list[Profile], mode: Mode) -> Shapes:
        first, at = mode.least_past, mode.exact_shape

        def first_misfit(tokens: int, end: int, past: int = first) -> int:
            """The shortest past that no profile allows, or `end`. Each allows a run of them."""
            index = signature.find_profile(at(past, tokens), profiles)
            if past >= end or index is None:
                return past

            def is_outside(n: int) -> bool:
                return signature.find_profile(at(n, tokens), [profiles[index]]) is None

            return first_misfit(tokens, end, bisect_left(range(end), True, past, key=is_outside))

        if first and POSITIONS not in signature.inputs:
            raise CannotDrive(f"it has no input {POSITIONS}")
        context = first_misfit(1, self._context or self._default_context(EXACT_CONTEXT))
        if context < (self._context or 2):
            raise _no_profile(signature, at(context, 1))
        chunk, last_start = 1, first
        if mode.chunks != "never":
            sizes = range(min(LONGEST_CHUNK, context // 2) if signature.takes_chunks else 1, 1, -1)
            chunk = next((n for n in sizes if first_misfit(n, first + 1) > first), 1)
            if chunk == 1:
                raise CannotDrive("it takes one token at a time")
        if mode.chunks == "anywhere":
            last_start = first_misfit(chunk, context - chunk + 1) - 1
        batch = self._batch or DEFAULT_BATCH
        return ExactShapes(batch, context, chunk, mode, last_start, signature.most_layers)

    def _default_context(self, most: int) -> int:
        return min(self._limit or most, self._window or most, most)


def _no_profile(signature: Signature, needed: Shape) -> TrtgenError:
    sizes = list(signature.input_shapes(needed).items())[:4]
    return CannotDrive(
        f"no profile of it allows {', '.join(f'{n} {list(size)}' for n, size in sizes)}",
        "Lower max_context or max_batch, build it with a profile that starts at one new token "
        "and an empty past, or give trtgen an ONNX file with dynamic axes.",
    )


def _tensor(value: onnx.ValueInfoProto) -> Tensor:
    kind = value.type.tensor_type
    if not kind.elem_type:
        raise CannotDrive(f"{value.name} is not a tensor")
    size = tuple(axis.dim_value if axis.dim_value > 0 else DYNAMIC for axis in kind.shape.dim)
    return Tensor(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type), size)


def _least(config: dict[str, Any], *names: str) -> int | None:
    return min((config[name] for name in names if isinstance(config.get(name), int)), default=None)

"""A user's own export: its files, its tokenizer and its limits."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from trtgen.backends import tensorrt
from trtgen.backends.tensors import DYNAMIC, Profile, Tensor
from trtgen.errors import ArgumentError, TrtgenError, whole_number
from trtgen.exports.choose_shapes import ShapeChooser
from trtgen.exports.merged import take_the_past_branch
from trtgen.exports.shapes import PADDED, Mode, Shapes
from trtgen.exports.signature import CannotDrive, Signature
from trtgen.models.conventions import conventions_of, read_configs
from trtgen.models.digests import digest
from trtgen.models.source import SMALL_FILES, locate
from trtgen.models.tokenizer import load_tokenizer

SUFFIXES = (".onnx", ".engine", ".plan", ".trt")
POSITION_LIMITS = "n_positions", "max_position_embeddings", "original_max_position_embeddings"


def is_export(model: object) -> bool:
    if isinstance(model, str | os.PathLike):
        return Path(model).suffix.lower() in SUFFIXES and not os.path.isdir(model)  # noqa: PTH112
    return hasattr(model, "create_execution_context")


class Export:
    """A user's model, opened.

    `model` is an ONNX file, a plan file or an ICudaEngine. The rest is as in Generator.
    """

    def __init__(
        self, model: Any, tokenizer: Any, max_context: int | None, max_batch: int | None
    ) -> None:
        is_file = isinstance(model, str | os.PathLike)
        self.path = Path(model).expanduser().absolute() if is_file else None
        self.engine: Any = None if is_file else model
        if self.path and not self.path.is_file():
            raise TrtgenError(f"There is no file {self.path}.")
        self.files = [self.path] if self.path else []  # The model is read from all of these.
        # These inputs of an ONNX file have fixed values, and its signature leaves them out.
        self.fixed_inputs: dict[str, NDArray[np.bool_]] = {}
        self.onnx: Signature | None = None
        if self.path and self.path.suffix.lower() == ".onnx":
            self.onnx = self._read_onnx(self.path)
        else:
            tensorrt.select_for(self.path or self.engine)

        tokenizer, configs = self._find_tokenizer_and_configs(tokenizer)
        self.conventions = conventions_of(str(self.path or "The engine"), tokenizer, configs)
        hf_config = configs[0] if configs else {}
        self._max_positions = _smallest(hf_config, *POSITION_LIMITS)
        slides = hf_config.get("use_sliding_window", True)
        self._sliding_window = _smallest(hf_config, "sliding_window") if slides else None
        self._max_batch = max_batch and int(max_batch)
        self._max_context = self._checked_context(max_context)

    def _find_tokenizer_and_configs(self, tokenizer: Any) -> tuple[Any, list[dict[str, Any]]]:
        folders = [self.path.parent] if self.path else []
        if folders and folders[0].name == "onnx":  # On the hub, the checkpoint is one folder up.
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
        return tokenizer, next(filter(None, map(read_configs, folders)), [])

    def _checked_context(self, max_context: int | None) -> int | None:
        if max_context is not None:
            return whole_number("For this model, max_context", max_context, 2, self._max_positions)
        if self.onnx and not (self._max_positions or self._sliding_window):
            raise TrtgenError(
                f"No config.json beside {self.path} or its tokenizer says how many positions the "
                "model has. Give max_context."
            )
        return None

    def _read_onnx(self, path: Path) -> Signature:
        try:
            graph = onnx.load(path, load_external_data=False).graph
        except Exception as error:  # This includes protobuf's own classes.
            raise TrtgenError(f"{path} is not a whole ONNX file: {error}") from error
        self.fixed_inputs = take_the_past_branch(graph)
        entries = (entry for weight in graph.initializer for entry in weight.external_data)
        self.files += sorted({path.parent / e.value for e in entries if e.key == "location"})
        if missing := next((file for file in self.files if not file.exists()), None):
            raise TrtgenError(f"{path} keeps weights in {missing}, which is missing.")
        weights = {weight.name for weight in graph.initializer}
        inputs = {x.name: _tensor(x) for x in graph.input if x.name not in weights}
        return Signature(inputs, {x.name: _tensor(x) for x in graph.output})

    @cached_property
    def identity(self) -> bytes:
        """Return a digest of the content of its files."""
        return repr([digest(file) for file in self.files]).encode()

    def __repr__(self) -> str:
        return f"Export({self.path}, max_context={self._max_context}, max_batch={self._max_batch})"

    def shapes(self, signature: Signature, profiles: list[Profile], mode: Mode = PADDED) -> Shapes:
        chooser = ShapeChooser(
            signature=signature,
            profiles=profiles,
            max_context=self._max_context,
            max_batch=self._max_batch,
            max_positions=self._max_positions,
            sliding_window=self._sliding_window,
        )
        return chooser.choose(mode)


def _tensor(value: onnx.ValueInfoProto) -> Tensor:
    kind = value.type.tensor_type
    if not kind.elem_type:
        raise CannotDrive(f"{value.name} is not a tensor")
    size = tuple(axis.dim_value if axis.dim_value > 0 else DYNAMIC for axis in kind.shape.dim)
    return Tensor(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type), size)


def _smallest(config: dict[str, Any], *names: str) -> int | None:
    return min((config[name] for name in names if isinstance(config.get(name), int)), default=None)

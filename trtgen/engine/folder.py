"""Opening an engine folder, and replacing its content in one atomic step."""

import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from filelock import FileLock
from numpy.typing import NDArray

from trtgen.engine.manifest import MANIFEST, Manifest, damaged
from trtgen.engine.reference import Reference
from trtgen.engine.weights import Weights
from trtgen.errors import TrtgenError
from trtgen.graph.builder import DTYPES
from trtgen.graph.decoder import decoder_graph
from trtgen.graph.inputs import Precision
from trtgen.graph.shapes import Buckets, Shape
from trtgen.graph.tables import norm_tables, rotary_tables
from trtgen.models.conventions import Conventions

WEIGHTS, TOKENIZER, REFERENCE = "weights.bin", "tokenizer.json", "reference.safetensors"
LOCK, PLANS = "trtgen.lock", "plans"
DATA = re.compile(r"data-[0-9a-f]{32}")


class Engine:
    """An engine folder, opened. It stays usable when the folder is built again meanwhile."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.plans = folder, folder / PLANS
        while True:
            manifest = Manifest.read(folder)
            try:
                self._open(manifest)
                return
            except (OSError, LookupError, TypeError, ValueError) as error:
                if Manifest.read(folder) == manifest:  # else a build replaced it under our hands
                    raise damaged(folder, f"{type(error).__name__}: {error}") from error

    def _open(self, manifest: Manifest) -> None:
        data = self.folder / manifest.data
        self.manifest = manifest
        self.spec, self.vocabulary = manifest.spec, manifest.spec.vocabulary
        self.dtype = DTYPES[manifest.dtype]
        self.precision = Precision(self.dtype, bool(manifest.quantize))
        self.buckets = Buckets(manifest.max_batch, manifest.max_context, self.spec.stable_length)
        self.conventions = Conventions(
            str(self.folder),
            manifest.generation,
            (data / TOKENIZER).read_bytes() if (data / TOKENIZER).exists() else None,
            manifest.chat_template,
            manifest.special_tokens,
        )
        self.weights = Weights(data / WEIGHTS, manifest.offsets, self.spec, self.precision)
        self.reference = Reference.from_bytes((data / REFERENCE).read_bytes())

    def graph(self, shape: Shape) -> onnx.ModelProto:
        capacity = self.buckets.capacity
        return decoder_graph(self.spec, self.precision, capacity, shape, self.vocabulary)

    def tables(self) -> dict[str, NDArray[np.float32]]:
        """The graphs' inputs that follow from the spec and the weights."""
        rotations = rotary_tables(self.spec, self.buckets.capacity)
        return rotations | norm_tables(self.spec, self.precision.quantized, self.weights.arrays)

    def graphs(self) -> dict[Shape, bytes]:
        return {shape: self.graph(shape).SerializeToString() for shape in self.buckets.shapes}


def is_engine(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def check_destination(folder: Path) -> None:
    """Refuse a folder that holds anything but an engine or what a killed build left."""
    if not folder.exists():
        return
    if folder.is_dir():
        names = [path.name for path in folder.iterdir()]
        ours = [name == LOCK or DATA.fullmatch(name) for name in names]
        if any(ours) if MANIFEST in names else all(ours):
            return
    raise TrtgenError(f"{folder} exists and is not an engine folder. Name a new or empty folder.")


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. A thread that holds it may take it again."""
    try:
        with FileLock(folder / LOCK, is_singleton=True):
            yield
    except OSError as error:
        raise TrtgenError(f"Cannot write the engine to {folder}: {error}") from error


def publish(folder: Path, write: Callable[[Path], Manifest]) -> None:
    """Have `write` fill a new data folder, then switch to it by renaming its manifest."""
    with writing(folder):
        data = folder / f"data-{uuid.uuid4().hex}"
        data.mkdir()
        try:
            (data / MANIFEST).write_bytes(write(data).to_bytes())
            for path in data.iterdir():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
        except BaseException:
            shutil.rmtree(data, ignore_errors=True)
            raise
        (data / MANIFEST).replace(folder / MANIFEST)
        for old in folder.iterdir():
            if DATA.fullmatch(old.name) and old != data:
                shutil.rmtree(old, ignore_errors=True)

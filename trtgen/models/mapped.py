"""Tensors as views of their safetensors file, so that only what is used is read."""

import json
import mmap
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trtgen.models.source import first_of, shard_index, weight_names
from trtgen.models.tensors import FLOATS_OF_8_BITS, PICKLES, Readers, stored_tensors

DTYPES: dict[str, Any] = {"F16": "f2", "BF16": ml_dtypes.bfloat16, "F32": "f4", "I32": "i4"}
DTYPES |= {"I8": "i1", "U8": "u1", **FLOATS_OF_8_BITS}


def mapped_tensors(folder: Path) -> Readers:
    """As `stored_tensors`, whose copies hold the GIL. The arrays are read-only."""
    maps = WeakValueDictionary[Path, mmap.mmap]()  # shared, as each keeps a file open

    def view(path: Path, dtype: Any, start: int, shape: list[int]) -> NDArray[Any]:
        if (content := maps.get(path)) is None:
            with path.open("rb") as file:
                content = maps[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray(shape, dtype, content, start)

    tensors, found = stored_tensors(folder), first_of(folder, weight_names(folder))
    assert found
    index = shard_index(found) or dict.fromkeys(tensors, str(found.relative_to(folder)))
    for file in {file for file in index.values() if not file.endswith(PICKLES)}:
        with (path := folder / file).open("rb") as opened:
            header = json.loads(opened.read(size := int.from_bytes(opened.read(8), "little")))
        for name, entry in header.items():
            if index.get(name) == file and entry["dtype"] in DTYPES:
                start = 8 + size + entry["data_offsets"][0]
                tensors[name] = partial(view, path, DTYPES[entry["dtype"]], start, entry["shape"])
    return tensors

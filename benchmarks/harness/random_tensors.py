"""Writing gigabytes of random tensors to safetensors files in seconds.

Each tensor is cut from a small pool of random numbers, so no whole tensor is ever in memory.
"""

import hashlib
import json
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

POOL_SIZE = 4_194_301  # This is a prime, so that no two rows of a matrix are the same.
FLOATS = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
}
NUM_THREADS = 16


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str  # This is safetensors' name. "I32" stands for eight 4-bit codes in each word.
    # For "I64" these are the values themselves. For "U8" they are an offset and a factor for random
    # bytes. Otherwise they are a mean and a standard deviation.
    values: tuple[float, ...]


def write_tensors(tensors: Iterable[tuple], folder: Path) -> None:
    """Write a file for each layer, and their index. Each item has the fields of a `Tensor`."""
    by_layer = defaultdict(list)
    for tensor in map(Tensor._make, tensors):
        by_layer[re.sub(r"(\d)\..*", r"\1", tensor.name)].append(tensor)
        _pool(tensor.dtype, tensor.values)  # Otherwise each thread would make this pool.
    # A file's name stands for its content, so that checkpoints can share files.
    files = {
        f"{hashlib.md5(repr(layer).encode()).hexdigest()}.safetensors": layer
        for layer in by_layer.values()
    }

    folder.mkdir(parents=True, exist_ok=True)
    for path in [folder / "config.json", *folder.glob("*.safetensors")]:
        path.unlink(missing_ok=True)
    with ThreadPoolExecutor(NUM_THREADS) as threads:
        list(threads.map(_write_or_link, [folder / name for name in files], files.values()))
    weight_map = {tensor.name: name for name, layer in files.items() for tensor in layer}
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@cache
def _pool(dtype: str, values: tuple[float, ...]) -> NDArray:
    if dtype == "I64":
        return np.array(values, np.int64)
    offset, factor = values
    random = np.random.default_rng(0)
    if dtype == "U8":
        return random.integers(256, size=POOL_SIZE, dtype=np.uint8) * factor + offset
    numbers = random.standard_normal(POOL_SIZE, np.float32) * factor + offset
    if dtype == "I32":
        codes = numbers.round().clip(1, 15).astype(np.uint32)
        return sum(np.roll(codes, -index * 4099) << (4 * index) for index in range(8))
    return numbers.astype(FLOATS[dtype])


def _write_or_link(path: Path, tensors: list[Tensor]) -> None:
    """Write a file, or make a hard link if a checkpoint beside this one has the same file."""
    if same := next(path.parents[1].glob(f"*/{path.name}"), None):
        path.hardlink_to(same)
        return
    tensors = sorted(tensors, key=_item_bytes, reverse=True)  # This keeps each tensor aligned.
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(_header(tensors))
        for tensor in tensors:
            _write_values(file, tensor)
    partial.rename(path)


def _item_bytes(tensor: Tensor) -> int:
    return _pool(tensor.dtype, tensor.values).itemsize


def _header(tensors: list[Tensor]) -> bytes:
    header = {"__metadata__": {"format": "pt"}}
    start = 0
    for tensor in tensors:
        end = start + math.prod(tensor.shape) * _item_bytes(tensor)
        entry = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
        header[tensor.name] = entry
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write_values(file: BinaryIO, tensor: Tensor) -> None:
    """Write a tensor by cycling through the pool, from a place that depends on its name."""
    pool = _pool(tensor.dtype, tensor.values)
    start = 0 if tensor.dtype == "I64" else zlib.crc32(tensor.name.encode()) % POOL_SIZE
    num_left = math.prod(tensor.shape)
    while num_left:
        values = pool[start : start + num_left]
        file.write(values.view(np.uint8))
        num_left -= len(values)
        start = 0

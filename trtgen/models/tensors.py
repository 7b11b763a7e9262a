"""Reading a checkpoint's tensors lazily: safetensors or PyTorch's .bin, whole or in shards."""

import importlib.util
import json
import mmap
import pickle
import zipfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from threading import Lock
from typing import Any
from weakref import WeakValueDictionary

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from trtgen.errors import TrtgenError
from trtgen.models.quantized.format import refusal
from trtgen.models.source import first_of, refuse_gguf, shard_index, weight_names

Reader = Callable[[], NDArray[Any]]
Readers = dict[str, Reader]  # The keys are the tensors' names.

PICKLE_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth")
FLOATS = ("float16", "bfloat16", "float32", "float64")
# NumPy's dtype for each dtype name in a safetensors header.
DTYPES: dict[str, Any] = {
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F32": np.float32,
    "F64": np.float64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "BOOL": np.bool_,
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def stored_tensors(folder: Path) -> Readers:
    """Return a reader for each tensor of the checkpoint in a folder."""
    names = weight_names(folder)
    found = first_of(folder, names)
    if found is None and (export := next(folder.glob("*.onnx"), None)):
        raise TrtgenError(f"{folder} holds an export and no checkpoint. Name its file, {export}.")
    if found is None:
        refuse_gguf(folder)
        raise TrtgenError(
            f"{folder} holds no weights: none of {', '.join(names)}. "
            "Save the model with transformers' save_pretrained to get them."
        )
    index = shard_index(found)
    if not index:
        return open_tensors(found)
    shards = {file: open_tensors(folder / file) for file in sorted(set(index.values()))}
    for name, file in index.items():
        if name not in shards[file]:
            raise TrtgenError(f"{found} places {name} in {file}, which does not hold it.")
    return {name: shards[file][name] for name, file in index.items()}


def open_tensors(path: Path) -> Readers:
    return _open_bin(path) if path.suffix in PICKLE_SUFFIXES else _open_safetensors(path)


def only_floats(tensors: Readers) -> Readers:
    """Wrap readers to refuse integers and FP8: quantized codes that no known format explains."""

    def read(name: str) -> NDArray[Any]:
        tensor = tensors[name]()
        if tensor.dtype.name not in FLOATS:
            raise refusal(f"{tensor.dtype} in {name} and no scale of a known format")
        return tensor

    return {name: partial(read, name) for name in tensors}


def read_once(read: Reader) -> Reader:
    """Cache a reader's tensor, so that threads that each need a part of it read it only once."""
    lock = Lock()
    cached_read = cache(read)

    def locked() -> NDArray[Any]:
        with lock:
            return cached_read()

    return locked


def torch_to_numpy(tensor: Any) -> NDArray[Any]:
    """View a host tensor by its bytes, as torch itself gives NumPy only NumPy's own types."""
    import torch

    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    bits = tensor.view(getattr(torch, f"int{8 * dtype.itemsize}"))
    return np.asarray(bits.numpy().view(dtype))


def _open_safetensors(path: Path) -> Readers:
    """Map the file. The safetensors library would copy tensors under the GIL, and has no FP8."""
    # A map keeps the file open, so all live views share one, and it closes with the last of them.
    maps = WeakValueDictionary[Path, mmap.mmap]()

    def view(name: str) -> NDArray[Any]:
        entry = header[name]
        if entry["dtype"] not in DTYPES:
            raise refusal(f"{entry['dtype']} in {name}")
        content = maps.get(path)
        if content is None:
            with path.open("rb") as file:
                content = maps[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        offset = data_start + entry["data_offsets"][0]
        return np.ndarray(entry["shape"], DTYPES[entry["dtype"]], content, offset)

    try:  # The library checks the header against the file.
        with safe_open(path, "numpy") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()
            return {name: partial(view, name) for name in checked.keys()}  # noqa: SIM118 (no dict)
    except (OSError, SafetensorError) as error:
        raise TrtgenError(f"{path} is incomplete or damaged: {error}") from error


def _open_bin(path: Path) -> Readers:
    if importlib.util.find_spec("torch") is None:
        raise TrtgenError(f"Reading {path} needs torch. Run: pip install 'torch>=2.6'")
    import torch

    if torch.__version__ < "2.6":  # torch compares this as a version, not as text
        raise TrtgenError(f"A torch before 2.6 cannot read {path} safely. Upgrade torch.")

    def read(name: str) -> NDArray[Any]:
        try:
            return torch_to_numpy(tensors[name].detach())
        except TypeError as error:
            raise refusal(f"{tensors[name].dtype} in {name}") from error

    try:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {name: partial(read, name) for name, x in tensors.items() if torch.is_tensor(x)}
    except pickle.UnpicklingError as error:
        raise TrtgenError(
            f"{path} is damaged, or holds more than tensors. trtgen never runs a pickle's code."
        ) from error
    except Exception as error:  # A truncated pickle can fail in nearly any way.
        raise TrtgenError(f"{path} is incomplete or damaged: {error}") from error

"""A checkpoint's stored tensors: safetensors or PyTorch's .bin, in one file or in shards."""

import importlib.util
import json
import pickle
import zipfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from threading import Lock
from typing import Any

import ml_dtypes  # also teaches NumPy, and so safetensors, about bfloat16
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from trtgen.errors import TrtgenError
from trtgen.models.quantized.format import refusal
from trtgen.models.source import first_of, refuse_gguf, shard_index, weight_names

Reader = Callable[[], NDArray[Any]]
Readers = dict[str, Reader]

PICKLES = (".bin", ".ckpt", ".pt", ".pth")
FLOATS = ("float16", "bfloat16", "float32", "float64")
FLOATS_OF_8_BITS = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E8M0": ml_dtypes.float8_e8m0fnu}


def stored_tensors(folder: Path) -> Readers:
    """For each stored name, a function that reads the tensor."""
    found = first_of(folder, names := weight_names(folder))
    if found is None and (export := next(folder.glob("*.onnx"), None)):
        raise TrtgenError(f"{folder} holds an export and no checkpoint. Name its file, {export}.")
    if found is None:
        refuse_gguf(folder)
        raise TrtgenError(
            f"{folder} holds no weights: none of {', '.join(names)}. "
            "Save the model with transformers' save_pretrained to get them."
        )
    if not (index := shard_index(found)):
        return open_tensors(found)
    shards = {file: open_tensors(folder / file) for file in sorted(set(index.values()))}
    for name, file in index.items():
        if name not in shards[file]:
            raise TrtgenError(f"{found} places {name} in {file}, which does not hold it.")
    return {name: shards[file][name] for name, file in index.items()}


def open_tensors(path: Path) -> Readers:
    return _open_bin(path) if path.suffix in PICKLES else _open_safetensors(path)


def only_floats(tensors: Readers) -> Readers:
    """Readers that refuse codes, which are no weights without a format that explains them."""

    def read(name: str) -> NDArray[Any]:
        if (tensor := tensors[name]()).dtype.name not in FLOATS:
            raise refusal(f"{tensor.dtype} in {name} and no scale of a known format")
        return tensor

    return {name: partial(read, name) for name in tensors}


def read_once(read: Reader) -> Reader:
    """A reader that keeps its tensor, for one that several threads each need a part of."""
    lock, kept = Lock(), cache(read)

    def locked() -> NDArray[Any]:
        with lock:
            return kept()

    return locked


def _open_safetensors(path: Path) -> Readers:
    def read(name: str) -> NDArray[Any]:
        with safe_open(path, "numpy") as file:
            if (stored := file.get_slice(name).get_dtype()) in FLOATS_OF_8_BITS:
                return _read_bytes(path, name, FLOATS_OF_8_BITS[stored])
            if stored.startswith("F") and stored not in ("F16", "F32", "F64"):
                raise refusal(f"{stored} in {name}")
            return np.asarray(file.get_tensor(name))

    try:
        with safe_open(path, "numpy") as file:
            return {name: partial(read, name) for name in file.keys()}  # noqa: SIM118 (no dict)
    except (OSError, SafetensorError) as error:
        raise TrtgenError(f"{path} is incomplete or damaged: {error}") from error


def _read_bytes(path: Path, name: str, dtype: type) -> NDArray[Any]:
    """A tensor of one-byte values. safetensors gives NumPy no floats of that size."""
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
        start, end = entry["data_offsets"]
        values = np.fromfile(file, np.uint8, end - start, offset=start)
    return np.asarray(values.view(dtype).reshape(entry["shape"]))


def _open_bin(path: Path) -> Readers:
    if importlib.util.find_spec("torch") is None:
        raise TrtgenError(f"Reading {path} needs torch. Run: pip install 'torch>=2.6'")
    import torch

    if torch.__version__ < "2.6":  # its class compares as a version
        raise TrtgenError(f"A torch before 2.6 cannot read {path} safely. Upgrade torch.")

    def read(name: str) -> NDArray[Any]:
        tensor = tensors[name].detach()
        try:  # by its bytes, as torch gives NumPy only NumPy's own types
            dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        except TypeError as error:
            raise refusal(f"{tensor.dtype} in {name}") from error
        bits = tensor.view(getattr(torch, f"int{8 * dtype.itemsize}"))
        return np.asarray(bits.numpy().view(dtype))

    try:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {name: partial(read, name) for name, x in tensors.items() if torch.is_tensor(x)}
    except pickle.UnpicklingError as error:
        raise TrtgenError(
            f"{path} is damaged, or holds more than tensors. trtgen never runs a pickle's code."
        ) from error
    except Exception as error:  # a cut pickle can fail in nearly any way
        raise TrtgenError(f"{path} is incomplete or damaged: {error}") from error

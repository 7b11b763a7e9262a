"""A checkpoint's stored tensors: safetensors or PyTorch's .bin, in one file or in shards."""

import importlib.util
import pickle
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # also teaches NumPy, and so safetensors, about bfloat16
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from trtgen.errors import TrtgenError
from trtgen.models.source import first_of, shard_index, weight_names

Reader = Callable[[], NDArray[Any]]
Readers = dict[str, Reader]

PICKLES = (".bin", ".ckpt", ".pt", ".pth")


def stored_tensors(folder: Path) -> Readers:
    """For each stored name, a function that reads the tensor."""
    found = first_of(folder, names := weight_names(folder))
    if found is None and (export := next(folder.glob("*.onnx"), None)):
        raise TrtgenError(f"{folder} holds an export and no checkpoint. Name its file, {export}.")
    if found is None:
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


def _open_safetensors(path: Path) -> Readers:
    def read(name: str) -> NDArray[Any]:
        with safe_open(path, "numpy") as file:
            if (stored := file.get_slice(name).get_dtype()) not in ("F16", "BF16", "F32", "F64"):
                raise _quantized(name, stored)
            return np.asarray(file.get_tensor(name))

    try:
        with safe_open(path, "numpy") as file:
            return {name: partial(read, name) for name in file.keys()}  # noqa: SIM118 (no dict)
    except (OSError, SafetensorError) as error:
        raise TrtgenError(f"{path} is incomplete or damaged: {error}") from error


def _open_bin(path: Path) -> Readers:
    if importlib.util.find_spec("torch") is None:
        raise TrtgenError(f"Reading {path} needs torch. Run: pip install 'torch>=2.6'")
    import torch

    if torch.__version__ < "2.6":  # its class compares as a version
        raise TrtgenError(f"A torch before 2.6 cannot read {path} safely. Upgrade torch.")

    def read(name: str) -> NDArray[Any]:
        tensor = tensors[name].detach()
        if tensor.dtype == torch.bfloat16:
            return np.asarray(tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16))
        if tensor.dtype not in (torch.float16, torch.float32, torch.float64):
            raise _quantized(name, tensor.dtype)
        return np.asarray(tensor.numpy())

    try:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {name: partial(read, name) for name, x in tensors.items() if torch.is_tensor(x)}
    except pickle.UnpicklingError as error:
        raise TrtgenError(
            f"{path} is damaged, or holds more than tensors. trtgen never runs a pickle's code."
        ) from error
    except Exception as error:  # a cut pickle can fail in nearly any way
        raise TrtgenError(f"{path} is incomplete or damaged: {error}") from error


def _quantized(name: str, kind: object) -> TrtgenError:
    return TrtgenError(f"{name} is quantized ({kind}). Use unquantized weights.")

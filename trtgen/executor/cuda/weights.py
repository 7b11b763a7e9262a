"""One model's weights on a GPU: uploading them, changing them, and moving them aside for sleep."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from trtgen import host
from trtgen.engine.update import Block
from trtgen.engine.weights import Bytes, Weights
from trtgen.errors import TrtgenError
from trtgen.executor.cuda.driver import Gpu, OutOfMemory, call
from trtgen.executor.cuda.host_backup import HostBackup
from trtgen.executor.cuda.virtual_memory import Region
from trtgen.executor.kv_cache_size import gib
from trtgen.executor.memory_plan import embedding_bytes
from trtgen.graph.inputs import stored_tensors
from trtgen.models.state_dict import as_numpy, is_torch
from trtgen.step.model import Model


def stored_weights(model: Model) -> Weights:
    """Return the engine's weights as they are stored, which is how a GPU runs them."""
    assert isinstance(model.weights, Weights)
    return model.weights


class GpuWeights(Mapping[str, NDArray[Any]]):
    """The bytes of a weights file. Looking up a name copies that tensor's current values."""

    def __init__(self, gpu: Gpu, model: Model, host_embedding: bool) -> None:
        """Upload the file. With `host_embedding`, its start goes to pinned memory instead."""
        weights = stored_weights(model)
        self._gpu = gpu
        self._tensors = stored_tensors(model.config, model.precision)
        self._offsets = weights.offsets
        self._num_host_bytes = embedding_bytes(model) if host_embedding else 0
        self._num_gpu_bytes = weights.size - self._num_host_bytes
        self._host_start, host_bytes = (
            gpu.pinned(self._num_host_bytes) if host_embedding else (0, b"")
        )
        self.region = Region(gpu, self._num_gpu_bytes)
        self._backup: HostBackup | None = None  # The first sleep makes it.
        self._start = self.region.address  # During sleep, this is the backup's address.

        self.addresses = {name: self._address(offset) for name, offset in weights.offsets.items()}
        self.matrices = range(self.region.address, self._address(weights.matrix_bytes))
        self._upload(weights, np.frombuffer(host_bytes, np.uint8))

    def write(self, blocks: Iterable[Block]) -> None:
        """Overwrite stored tensors, wherever they are now. No step may be running."""
        gpu = self._gpu
        torch_streams = set()
        try:
            for name, offset, values in blocks:
                target = self._address(self._offsets[name]) + offset
                if (
                    is_torch(values)
                    and values.is_cuda
                    and values.get_device() == gpu.target.ordinal
                ):
                    # On torch's stream, the copy runs after the conversion, and before torch uses
                    # the memory of `values` again.
                    stream = sys.modules["torch"].cuda.current_stream(values.device)
                    torch_streams.add(stream)
                    with gpu:
                        source = values.data_ptr()
                        call(cu.cuMemcpyAsync, target, source, values.nbytes, stream.cuda_stream)
                else:
                    array = as_numpy(values)
                    self._copy(target, array.ctypes.data, array.nbytes)
        finally:
            for stream in torch_streams:
                stream.synchronize()

    def allocate_backup(self) -> None:
        """Allocate host memory for sleep, once."""
        if self._backup:
            return
        free = host.free_memory()
        shortage = TrtgenError(
            f"sleep needs {gib(self._num_gpu_bytes)} of host memory for the weights, and cannot "
            f"get it. The host has {gib(free)} free. The Generator is still awake."
        )
        if self._num_gpu_bytes > free:
            raise shortage
        try:
            self._backup = HostBackup(self._gpu, self._num_gpu_bytes)
        except (MemoryError, OutOfMemory):
            raise shortage from None

    def move_to_backup(self) -> None:
        """Copy the weights to the host. Until `restore`, that copy is the one that counts."""
        assert self._backup
        if self._start == self.region.address:
            self._backup.download(self.region.address)
            self._start = self._backup.address

    def restore(self) -> None:
        assert self._backup
        if self._start != self.region.address:
            self._backup.upload(self.region.address)
            self._start = self.region.address

    def __getitem__(self, name: str) -> NDArray[Any]:
        dtype, shape = self._tensors[name]
        array = np.empty(shape, dtype)
        self._copy(array.ctypes.data, self._address(self._offsets[name]), array.nbytes)
        return array

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def _address(self, offset: int) -> int:
        """Return where the byte at this offset of the file is now."""
        if offset < self._num_host_bytes:
            return self._host_start + offset
        return self._start + offset - self._num_host_bytes

    def _upload(self, weights: Weights, on_host: Bytes) -> None:
        def upload(offset: int, chunk: Bytes) -> None:
            split = min(max(self._num_host_bytes - offset, 0), chunk.size)
            if split:
                on_host[offset : offset + split] = chunk[:split]
            if split < chunk.size:
                with self._gpu:  # This runs on one of the threads that read the file.
                    self._gpu.upload(self._address(offset + split), chunk[split:])

        weights.read(upload)

    def _copy(self, target: int, source: int, size: int) -> None:
        """Copy and wait. The driver tells from each address whether it is on the host."""
        with self._gpu:
            call(cu.cuMemcpyAsync, target, source, size, self._gpu.stream)
            self._gpu.synchronize()

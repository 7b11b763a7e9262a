"""The vision encoder on a GPU. Each of its layers is a CUDA graph, for each bucket of patches."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from math import isqrt
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from msgspec.structs import replace
from numpy.typing import NDArray

from trtgen.engine.compiler import PlanRecipe, Recipe
from trtgen.engine.weights import Bytes, TensorFile
from trtgen.errors import TrtgenError
from trtgen.executor.cpu.encoder import CpuEncoder
from trtgen.executor.cuda.capture import CudaGraph, capture
from trtgen.executor.cuda.driver import Gpu, call, call_holding_gil
from trtgen.executor.cuda.programs import Programs
from trtgen.executor.limits import bucket_for
from trtgen.kernels.images.launches import crop_attention_launch
from trtgen.models.encoders.config import CHANNELS
from trtgen.models.encoders.crop import Crop, crop_of
from trtgen.step.batch import Encode
from trtgen.step.encoder import Encoder, EncoderOp

INPUTS = "count", "geometry", "pixels"
UPLOAD_BYTES = 2**25  # The pinned buffers for crops take about this much together.
MAX_UPLOADS = 32
# The check at load refuses features that differ from the CPU's by more than this share.
TOLERANCES = {"float32": 0.02, "float16": 0.1, "bfloat16": 0.5}


class CudaEncoder:
    """The vision encoder on a GPU. Its methods are called with the GPU's context current."""

    def __init__(self, gpu: Gpu, encoder: Encoder) -> None:
        self.config = encoder.config
        self.num_feature_rows = encoder.num_feature_rows
        self._gpu = gpu
        self._encoder = encoder
        self._buffers = encoder.buffers()
        self._attention = {
            bucket: crop_attention_launch(self.config, encoder.dtype, bucket, gpu.target)
            for bucket in encoder.buckets
        }
        self._addresses: dict[str, int] = {}
        self._graphs: dict[int, list[CudaGraph]] = {}
        self._layer_seconds: dict[int, float] = {}

    def recipes(self) -> dict[str, Recipe]:
        encoder = self._encoder
        recipes: dict[str, Recipe] = {
            launch.kernel.name: launch.kernel for launch in self._attention.values()
        }
        for kind in dict.fromkeys(op.kind for ops in encoder.layers for op in ops):
            if kind == "attention":
                continue
            for size in dict.fromkeys(map(encoder.plan_patches, encoder.buckets)):
                graph = encoder.lower(kind, size).SerializeToString()
                recipes[_plan_name(kind, size)] = PlanRecipe(graph)
        return recipes

    def allocate(self) -> dict[str, int]:
        """Upload the weights and make the buffers. Return the addresses of the feature cache."""
        gpu = self._gpu
        weights = self._encoder.weights
        assert isinstance(weights, TensorFile)
        start = gpu.zeros(weights.size)

        def upload(offset: int, chunk: Bytes) -> None:
            with gpu:  # This runs on one of the threads that read the file.
                gpu.upload(start + offset, chunk)

        weights.read(upload)
        self._addresses = {name: start + offset for name, offset in weights.offsets.items()}
        feature_cache = self._encoder.feature_cache()
        for name, buffer in (self._buffers | feature_cache).items():
            self._addresses[name] = gpu.zeros(buffer.size)
        self._addresses["count"] = gpu.zeros(4)

        # A copy from pageable memory would make the host wait for the steps that are queued.
        crop_bytes = 4 + self._buffers["geometry"].size + self._buffers["pixels"].size
        num_uploads = min(max(2, UPLOAD_BYTES // crop_bytes), MAX_UPLOADS)
        self._uploads = deque(
            (gpu.pinned(crop_bytes)[1], gpu.event(blocking=False)) for _ in range(num_uploads)
        )
        return {name: self._addresses[name] for name in feature_cache}

    def capture(self, programs: Programs, workspace: int) -> None:
        """Make the graphs, and time each bucket."""
        for bucket in self._encoder.buckets:
            self._graphs[bucket] = [
                capture(self._gpu, partial(self._enqueue, programs, workspace, ops, bucket))
                for ops in self._encoder.layers
            ]
        for bucket in self._encoder.buckets:
            crop = self._probe(bucket)
            self._gpu.synchronize()
            self._upload(crop)
            self._gpu.synchronize()
            started = time.perf_counter()
            for graph in self._graphs[bucket]:
                graph.launch()
            self._gpu.synchronize()
            self._layer_seconds[bucket] = (time.perf_counter() - started) / self.config.layers

    def layer_seconds(self, num_patches: int) -> float:
        return self._layer_seconds[bucket_for(num_patches, self._encoder.buckets)]

    def encode(self, encodes: Sequence[Encode]) -> None:
        for crop, layers, feature_row in encodes:
            if layers.start == 0:
                self._upload(crop)
            graphs = self._graphs[bucket_for(crop.num_patches, self._encoder.buckets)]
            for layer in layers:
                graphs[layer].launch()
            if feature_row is not None:
                self._store_features(crop.num_tokens, feature_row)

    def write_weights(self, weights: Mapping[str, NDArray[Any]]) -> None:
        with self._gpu:  # The executor does not call this method, so no context is current.
            for name, values in weights.items():
                self._gpu.upload(self._addresses[name], values.reshape(-1).view(np.uint8))
            self._gpu.synchronize()

    def check(self) -> None:
        """Compare every bucket with the CPU, as TensorRT's wrong results come without an error.

        Attention gives the same for many copies of a small crop as for one. So the CPU encodes the
        small crop, and each bucket is filled with copies of it.
        """
        encoder = self._encoder
        assert isinstance(encoder.weights, TensorFile)
        all_layers = range(self.config.layers)
        small = _small_crop(encoder)
        on_cpu = CpuEncoder(Encoder(self.config, encoder.dtype, encoder.weights.load()))
        on_cpu.encode([Encode(small, all_layers, feature_row=0)])
        for bucket in encoder.buckets:
            crop = self._probe(bucket)
            self.encode([Encode(crop, all_layers, feature_row=0)])
            for name, plane in on_cpu.feature_cache.items():
                expected = plane[: small.num_tokens].astype(np.float32)
                features = self._download(name, crop.num_tokens).reshape(-1, *expected.shape)
                errors = np.linalg.norm(features - expected, axis=(1, 2))
                if not errors.max() <= TOLERANCES[encoder.dtype.name] * np.linalg.norm(expected):
                    raise TrtgenError(
                        f"Here the vision encoder gives wrong features for {bucket} patches. "
                        "Load the model with images=False, or build it with another dtype."
                    )

    def _enqueue(
        self, programs: Programs, workspace: int, ops: list[EncoderOp], bucket: int
    ) -> None:
        size = self._encoder.plan_patches(bucket)
        for op in ops:
            if op.kind == "attention":
                address = partial(self._address, op, 0)
                programs.enqueue(self._attention[bucket], address, workspace)
                continue
            for first_patch in range(0, bucket, size):
                address = partial(self._address, op, first_patch)
                programs.enqueue(_plan_name(op.kind, size), address, workspace)

    def _address(self, op: EncoderOp, first_patch: int, local_name: str) -> int:
        """Return the address of a weight, or of a buffer's part from that patch on."""
        name = op.resolve(local_name)
        if name not in self._buffers:
            return self._addresses[name]
        offset = self._buffers[name].size * first_patch // self._encoder.buckets[-1]
        return self._addresses[name] + offset

    def _upload(self, crop: Crop) -> None:
        """Copy a crop to the GPU through the pinned buffer that has been idle for longest."""
        pinned, copied = self._uploads[0]
        self._uploads.rotate()
        if not call_holding_gil("cuEventQuery", copied):
            call(cu.cuEventSynchronize, copied)
        offset = 0
        contents = np.int32(crop.num_patches).tobytes(), crop.geometry, crop.pixels
        for name, content in zip(INPUTS, contents, strict=True):
            own = pinned[offset : offset + len(content)]
            own[:] = content
            self._gpu.upload(self._addresses[name], np.frombuffer(own, np.uint8))
            offset += len(content)
        call_holding_gil("cuEventRecord", copied, self._gpu.stream)

    def _store_features(self, num_tokens: int, first_row: int) -> None:
        row_bytes = self.config.output_size * self._encoder.dtype.itemsize
        for merger in self.config.mergers:
            target = self._addresses[f"features.{merger}"] + first_row * row_bytes
            source = self._addresses[f"merged.{merger}"]
            call(cu.cuMemcpyDtoDAsync, target, source, num_tokens * row_bytes, self._gpu.stream)

    def _download(self, name: str, num_rows: int) -> NDArray[np.float32]:
        dtype = self._encoder.dtype
        num_words = num_rows * self.config.output_size * dtype.itemsize // 4
        return self._gpu.download(self._addresses[name], num_words).view(dtype).astype(np.float32)

    def _probe(self, bucket: int) -> Crop:
        """Fill a bucket with copies of the small crop."""
        small = _small_crop(self._encoder)
        copies = bucket // small.num_patches
        return replace(
            small,
            rows=small.rows * copies,
            pixels=small.pixels * copies,
            geometry=small.geometry * copies,
        )


def _small_crop(encoder: Encoder) -> Crop:
    """Make a crop of up to 2 x 2 tokens, with smooth waves of colour."""
    config = encoder.config
    side = min(2, isqrt(config.max_tokens)) * config.merge_size * config.patch_size
    channel, row, column = np.indices((CHANNELS, side, side))
    waves = np.sin(channel + row / 7) * np.cos(2 * channel + column / 11)
    return crop_of(config, (128 + 127 * waves).astype(np.uint8))


def _plan_name(kind: str, num_patches: int) -> str:
    return f"encoder-{kind}-{num_patches}"

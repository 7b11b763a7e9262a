"""The memory behind a step's names on a GPU."""

from collections.abc import Mapping

import numpy as np

from trtgen.engine.weights import Bytes, Weights
from trtgen.executor.cuda.driver import Gpu
from trtgen.executor.cuda.staging import WORD
from trtgen.executor.limits import Limits
from trtgen.executor.memory_plan import embedding_bytes
from trtgen.graph.inputs import ALIGNMENT
from trtgen.kernels.span import BLOCK_SIZE
from trtgen.step.model import DRAFTER, PROPOSAL, TOKEN_CACHE, Model
from trtgen.step.stages import StepStages


def stored_weights(model: Model) -> Weights:
    """On a GPU, a model runs on its engine's weights file as it is."""
    assert isinstance(model.weights, Weights)
    return model.weights


class GpuMemory:
    def __init__(
        self, gpu: Gpu, stages: StepStages, limits: Limits, scratch_bytes: Mapping[str, int]
    ) -> None:
        """Upload the weights and make the buffers. The KV cache then gets what is left."""
        self._gpu = gpu
        self._stages = stages
        self.addresses: dict[str, int] = {}
        self.matrices: list[range] = []  # The addresses of each model's weight matrices.
        for model in stages.models:
            self._upload_weights(model, limits.host_embedding and model is stages.target)

        sizes = {name: size * limits.max_tokens for name, size in stages.buffer_row_bytes().items()}
        del sizes["logits"]  # The sampler has those.
        if stages.drafter:
            inputs = DRAFTER + "tokens", *(PROPOSAL + n for n in ("tokens", "positions", "rows"))
            sizes |= dict.fromkeys(inputs, WORD * limits.max_tokens)
        for name, size in (sizes | dict(scratch_bytes)).items():
            self.addresses[name] = gpu.zeros(size)

    def allocate_caches(self, limits: Limits) -> None:
        """Make the KV cache as one allocation, and the tables that depend on the context."""
        sizes: list[int] = []
        offsets: dict[str, int] = {}
        for model in self._stages.models:
            for index, cache in enumerate(model.caches):
                num_blocks = limits.num_hybrid_blocks if model.is_hybrid(index) else limits.blocks
                size = num_blocks * cache.block_bytes(model.precision.dtype.itemsize)
                size += -size % ALIGNMENT
                for name, offset in cache.offsets(size).items():
                    offsets[model.resolve(f"layer.{name}", index)] = sum(sizes) + offset
                sizes.append(size)
            for name, table in model.constants(limits.max_context).items():
                self.addresses[model.prefix + name] = self._gpu.uploaded(table)
        if self._stages.drafter and self._stages.drafter.looks_up:
            offsets[TOKEN_CACHE] = sum(sizes)
            sizes.append(limits.blocks * BLOCK_SIZE * WORD)

        start = self._gpu.zeros(sum(sizes))
        self.kv_cache = range(start, start + sum(sizes))
        self.addresses |= {name: start + offset for name, offset in offsets.items()}

    def _upload_weights(self, model: Model, host_embedding: bool) -> None:
        """With `host_embedding`, the start of the weights file goes to pinned memory instead."""
        weights = stored_weights(model)
        num_host_bytes = embedding_bytes(model) if host_embedding else 0
        host_address, host_bytes = self._gpu.pinned(num_host_bytes) if host_embedding else (0, b"")
        on_host = np.frombuffer(host_bytes, np.uint8)
        start = self._gpu.zeros(weights.size - num_host_bytes)
        origin = start - num_host_bytes  # A tensor on the GPU lies at this address plus its offset.

        def upload(offset: int, chunk: Bytes) -> None:
            split = min(max(num_host_bytes - offset, 0), chunk.size)
            if split:
                on_host[offset : offset + split] = chunk[:split]
            if split < chunk.size:
                with self._gpu:  # This runs on one of the threads that read the file.
                    self._gpu.upload(origin + offset + split, chunk[split:])

        weights.read(upload)
        self.matrices.append(range(start, origin + weights.matrix_bytes))
        for name, offset in weights.offsets.items():
            base = host_address if offset < num_host_bytes else origin
            self.addresses[model.prefix + name] = base + offset

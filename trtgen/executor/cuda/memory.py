"""The memory behind a step's names on a GPU."""

from collections.abc import Mapping

from trtgen.engine.update import WeightUpdate
from trtgen.errors import TrtgenError
from trtgen.executor.cuda.driver import Gpu, OutOfMemory
from trtgen.executor.cuda.prefetch import MATRICES_END
from trtgen.executor.cuda.staging import WORD
from trtgen.executor.cuda.virtual_memory import Region
from trtgen.executor.cuda.weights import GpuWeights
from trtgen.executor.kv_cache_size import gib
from trtgen.executor.limits import Limits
from trtgen.graph.inputs import ALIGNMENT, aliases
from trtgen.kernels.span import BLOCK_SIZE
from trtgen.step.model import DRAFTER, PROPOSAL, TOKEN_CACHE, Model
from trtgen.step.stages import StepStages


class GpuMemory:
    def __init__(
        self, gpu: Gpu, stages: StepStages, limits: Limits, scratch_bytes: Mapping[str, int]
    ) -> None:
        """Upload the weights and make the buffers. The KV cache then gets what is left."""
        self._gpu = gpu
        self._stages = stages
        self.addresses: dict[str, int] = {}
        self.read_once: list[range] = []  # The L2 cache should evict these matrices first.
        self._weights: list[GpuWeights] = []
        self._regions: list[Region] = []  # `sleep` frees these.
        for model in stages.models:
            self._upload_weights(model, limits.host_embedding and model is stages.target)

        sizes = {name: size * limits.max_tokens for name, size in stages.buffer_row_bytes().items()}
        del sizes["logits"]  # The sampler allocates the logits.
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
                is_hybrid = model.is_hybrid(index)
                num_blocks = limits.num_hybrid_blocks if is_hybrid else limits.num_blocks
                size = num_blocks * cache.block_bytes(model.precision.dtype.itemsize)
                size += -size % ALIGNMENT
                for name, offset in cache.offsets(size).items():
                    offsets[model.resolve(f"layer.{name}", index)] = sum(sizes) + offset
                sizes.append(size)
            for name, table in model.constants(limits.max_context).items():
                self.addresses[model.prefix + name] = self._gpu.uploaded(table)
        if self._stages.drafter and self._stages.drafter.looks_up:
            offsets[TOKEN_CACHE] = sum(sizes)
            sizes.append(limits.num_blocks * BLOCK_SIZE * WORD)

        region = Region(self._gpu, sum(sizes))
        self._regions.append(region)
        start = region.address
        self.kv_cache = range(start, start + sum(sizes))
        self.addresses |= {name: start + offset for name, offset in offsets.items()}

    def write_weights(self, update: WeightUpdate) -> None:
        weights = self._weights[0]  # The target model's weights have no prefix in their names.
        weights.write(update.blocks())
        tables = update.norm_tables(weights)
        with self._gpu:
            for name, table in tables.items():
                self._gpu.upload(self.addresses[name], table)
            self._gpu.synchronize()

    def prepare_to_sleep(self) -> None:
        if not self._gpu.has_virtual_memory:
            raise TrtgenError(
                f"sleep needs CUDA's virtual memory management, which this {self._gpu.target.name} "
                "lacks."
            )
        for weights in self._weights:
            weights.allocate_backup()

    def sleep(self) -> None:
        """Free the weights' memory and the KV cache. The small buffers and tables stay."""
        for weights in self._weights:
            weights.move_to_backup()
        with self._gpu:
            for region in self._regions:
                region.release()

    def wake(self) -> None:
        try:
            with self._gpu:
                for region in self._regions:
                    region.acquire()
        except OutOfMemory:
            self.sleep()
            with self._gpu:
                free = self._gpu.free_bytes()
            needed = sum(region.size for region in self._regions)
            raise TrtgenError(
                f"wake needs {gib(needed)} for the weights and the KV cache, and the GPU has "
                f"{gib(free)} free. Free more, as with torch.cuda.empty_cache(), and try again."
            ) from None
        for weights in self._weights:
            weights.restore()

    def _upload_weights(self, model: Model, host_embedding: bool) -> None:
        weights = GpuWeights(self._gpu, model, host_embedding)
        self._weights.append(weights)
        self._regions.append(weights.region)
        if _gate_up_bytes(model) <= self._gpu.largest_hint:
            self.read_once.append(weights.matrices)
        self.addresses[model.prefix + MATRICES_END] = weights.matrices.stop
        for name, address in weights.addresses.items():
            self.addresses[model.prefix + name] = address


def _gate_up_bytes(model: Model) -> int:
    """Return the bytes of the largest matrix that holds a layer's gate and up, or else 0.

    An eviction hint that covers only a part of such a matrix makes its GEMM slower than none.
    """
    views = aliases(model.config, model.precision).items()
    return max((view.size for name, (_, view) in views if ".gate_up." in name), default=0)

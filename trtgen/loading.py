"""From a model's name and the settings of a load to an executor that is ready to run."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from trtgen.adapters import Adapters
from trtgen.backends import tensorrt
from trtgen.config import LoadConfig
from trtgen.engine.draft_head import DraftHeadEngine, use_draft_head
from trtgen.engine.folder import Engine
from trtgen.engine.load import load_engine, use_engine
from trtgen.engine.manifest import Manifest, Settings
from trtgen.errors import ArgumentError
from trtgen.executor.cpu.engine_runner import CpuEngineRunner
from trtgen.executor.cpu.executor import CpuExecutor
from trtgen.executor.cpu.weights import weights_for_cpu
from trtgen.executor.limits import Limits
from trtgen.executor.protocol import Executor
from trtgen.executor.sizing import Sizing
from trtgen.exports.export import Export, is_export
from trtgen.exports.on_cpu import ExportOnCpu
from trtgen.graph.adapter_pool import AdapterPool, PageLayout, pages_for
from trtgen.graph.builder import FLOAT32
from trtgen.models.conventions import Conventions
from trtgen.reporting import log
from trtgen.step.drafters.catalog import DraftEngine, make_drafter, open_draft_engine
from trtgen.step.encoder import Encoder
from trtgen.step.model import Model, ModelWeights
from trtgen.step.stages import StepStages

if TYPE_CHECKING:
    from trtgen.executor.cuda.driver import Gpu
    from trtgen.executor.cuda.executor import CudaExecutor
    from trtgen.executor.cuda.runner import CudaRunner


NO_ENCODER = (
    "this engine has no vision encoder. If docs/images.md lists its model, build the engine again"
)


class Loaded(NamedTuple):
    conventions: Conventions
    executor: Executor
    manifest: Manifest | None = None  # A user's own ONNX file or plan has none.
    adapters: Adapters | None = None


@dataclass(frozen=True)
class Loader:
    gpu: int | None = None  # None stands for the CPU.
    config: LoadConfig = field(default_factory=LoadConfig)
    gpu_lowering: bool = False  # The CPU runs the very graphs that a GPU gets.

    @property
    def settings(self) -> Settings:
        """Return the settings that a build takes too."""
        return Settings(
            dtype=self.config.dtype,
            quantize=self.config.quantize,
            max_context=self.config.max_context,
            max_batch=self.config.max_batch,
        )

    def load(self, model: Any) -> Loaded:
        settings = self.settings
        if not is_export(model):
            if self.config.tokenizer is not None:
                raise ArgumentError("tokenizer is for ONNX files and TensorRT engines only.")
            return load_engine(model, self._load_engine, settings.dtype, settings.quantize)
        if self.config.speculate is not None or settings.dtype or settings.quantize:
            raise ArgumentError(
                "speculate, dtype and quantize are for checkpoints and engine folders, not exports."
            )
        if self.config.images:
            raise ArgumentError("images is for checkpoints and engine folders, not exports.")
        if self.config.kv_cache_dtype != "auto":
            raise ArgumentError(
                "kv_cache_dtype is for checkpoints and engine folders, not exports."
            )
        if self.config.serves_adapters:
            raise ArgumentError("Adapters are for checkpoints and engine folders, not exports.")
        export = Export(model, self.config.tokenizer, settings.max_context, settings.max_batch)
        return Loaded(export.conventions, self.executor(export))

    def limits(self, engine: Engine, draft: DraftEngine | None = None) -> Limits:
        """Return the limits that were asked for. The load's settings win over the build's."""
        self.settings.check_context(engine.config)
        max_context = self.config.max_context or engine.manifest.max_context
        max_batch = self.config.max_batch or engine.manifest.max_batch
        limits = Limits.of_model(engine.config, max_context, max_batch)
        return _within_draft(limits, draft) if draft else limits

    def executor(
        self,
        model: Engine | Export,
        limits: Limits | None = None,
        draft: DraftEngine | None = None,
        check: bool = True,
    ) -> "CpuExecutor | CudaExecutor":
        """Load a model, size its KV cache and warm it up. Without `check`, wrong plans run too."""
        sizing = Sizing(self.config.kv_cache_memory)
        exact_fp32 = self.gpu is not None and _is_fp32(model)
        with tensorrt.loading(exact_fp32=exact_fp32), sizing.explaining_shortage():
            executor = self._open(model, limits, draft, sizing)
            try:
                free = executor.free_bytes()
                block_bytes = executor.model.block_bytes
                executor.start(sizing.size_kv_cache(executor.limits, block_bytes, free))
                if check:
                    executor.model.check(executor)
            except BaseException:
                executor.close()
                raise
        return executor

    def conventions(self, engine: Engine, executor: Executor) -> Conventions:
        """Add the executor's vision encoder, or else the reason why it has none."""
        if executor.encoder:
            return engine.conventions._replace(encoder=executor.encoder.config)
        if engine.manifest.encoder is None:
            reason = NO_ENCODER
        elif self._wants_images:
            reason = "the vision encoder did not fit on the GPU. To insist on it, pass images=True"
        else:
            reason = "the model was loaded without its vision encoder. Pass images=True or --images"
        return engine.conventions._replace(without_encoder=reason)

    @property
    def _wants_images(self) -> bool:
        return self.config.images is not False

    def _load_engine(self, engine: Engine) -> Loaded:
        # A bad adapter is refused before the plans are built.
        adapters = None
        if self.config.serves_adapters:
            has_encoder = engine.manifest.encoder is not None and self._wants_images
            adapters = Adapters(engine, self.config, has_encoder)
        loader = self._with_room_for(adapters) if adapters else self

        def load(draft: DraftEngine | None) -> Loaded:
            executor = loader.executor(engine, draft=draft)
            return Loaded(self.conventions(engine, executor), executor, engine.manifest, adapters)

        speculate = self.config.speculate
        draft = None if speculate is None else open_draft_engine(speculate, engine)
        if isinstance(draft, DraftHeadEngine):
            return use_draft_head(draft, engine, load)
        return use_engine(draft, load) if draft else load(None)

    def _with_room_for(self, adapters: Adapters) -> "Loader":
        config = replace(
            self.config, max_adapters=adapters.num_slots, max_adapter_rank=adapters.max_rank
        )
        return replace(self, config=config)

    def _open(
        self,
        model: Engine | Export,
        limits: Limits | None,
        draft: DraftEngine | None,
        sizing: Sizing,
    ) -> "CpuExecutor | CudaExecutor":
        if self.gpu is None:
            if isinstance(model, Export):
                return CpuExecutor(ExportOnCpu(model))
            limits = limits or self.limits(model, draft)
            stages = self._stages(model, draft)
            sizing.note_cpu(stages)
            return CpuExecutor(CpuEngineRunner(model, stages, _for_encoder(limits, stages)))

        # These imports need cuda-python, which not every platform has.
        from trtgen.executor.cuda.engine_runner import CudaEngineRunner
        from trtgen.executor.cuda.executor import CudaExecutor
        from trtgen.exports.on_gpu import ExportOnGpu

        def load(gpu: "Gpu") -> "CudaRunner":
            if isinstance(model, Export):
                return ExportOnGpu(gpu, model)
            stages = self._stages(model, draft)
            wanted = limits or self.limits(model, draft)
            free = gpu.free_bytes()
            if self.config.images is None:
                stages = sizing.without_encoder_if_short(stages, _for_encoder(wanted, stages), free)
            fitting = sizing.fit_gpu(stages, _for_encoder(wanted, stages), free)
            return CudaEngineRunner(gpu, model, stages, fitting)

        return CudaExecutor(load, self.gpu, self.config.wait)

    def _stages(self, engine: Engine, draft: DraftEngine | None) -> StepStages:
        kv_cache_dtype = (
            None if self.config.kv_cache_dtype == "auto" else self.config.kv_cache_dtype
        )
        target = Model(self._weights(engine), kv_cache_dtype=kv_cache_dtype)
        encoder = self._encoder(engine)
        if self.config.max_adapters and self.config.max_adapter_rank:
            target.adapter_pool = AdapterPool(
                layout=PageLayout(engine.config),
                dtype=target.precision.dtype,
                num_slots=self.config.max_adapters,
                pages_per_slot=pages_for(self.config.max_adapter_rank),
            )
        if self.config.speculate is None:
            return StepStages(target, encoder=encoder)
        draft_weights = self._weights(draft) if draft else None
        drafter = make_drafter(target, draft_weights, self.config.num_draft_tokens)
        return StepStages(target, drafter, encoder)

    def _encoder(self, engine: Engine) -> Encoder | None:
        config = engine.manifest.encoder
        if config is None and self.config.images:
            raise ArgumentError(f"images is True, and {NO_ENCODER}.")
        if config is None or engine.encoder_weights is None or not self._wants_images:
            return None
        if self.gpu is not None:
            return Encoder(config, engine.dtype, engine.encoder_weights)
        weights = engine.encoder_weights.load()
        if self.gpu_lowering:
            return Encoder(config, engine.dtype, weights)
        widened = {name: array.astype(FLOAT32, copy=False) for name, array in weights.items()}
        return Encoder(config, FLOAT32, widened)

    def _weights(self, engine: Engine | DraftHeadEngine) -> ModelWeights:
        if self.gpu is None:
            return weights_for_cpu(engine, self.gpu_lowering)
        return ModelWeights(engine.config, engine.precision, engine.weights)


def _for_encoder(limits: Limits, stages: StepStages) -> Limits:
    if stages.encoder is None:
        return limits
    return replace(limits, unsplit_tokens=stages.encoder.config.unsplit_tokens)


def _within_draft(limits: Limits, draft: DraftEngine) -> Limits:
    """Lower a default context to the draft model's. Refuse a longer one that the user chose."""
    num_positions = draft.config.max_positions
    if num_positions >= limits.max_context:
        return limits
    if not limits.context_may_shrink:
        raise ArgumentError(
            f"The draft has {num_positions} positions, and max_context is {limits.max_context}. "
            f"Pass max_context={num_positions}."
        )
    log.warning(f"max_context is {num_positions}, as the draft has no more positions.")
    return replace(limits, max_context=num_positions)


def _is_fp32(model: Engine | Export) -> bool:
    if isinstance(model, Export):
        return bool(model.onnx and model.onnx.pasts[0].dtype == FLOAT32)
    return bool(model.dtype == FLOAT32)

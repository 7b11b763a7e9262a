"""From a model's name and the settings of a load to executors that are ready to run."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from trtgen.backends import tensorrt
from trtgen.config import LoadConfig
from trtgen.engine.folder import Engine
from trtgen.engine.load import load_engine, open_engine, use_engine
from trtgen.engine.locations import Location
from trtgen.engine.manifest import Settings
from trtgen.errors import ArgumentError, TrtgenError
from trtgen.executor.cpu.decoder import DecoderOnCpu
from trtgen.executor.cpu.executor import CpuExecutor
from trtgen.executor.limits import DEFAULT_BATCH, Limits, with_kv_cache
from trtgen.executor.protocol import Executor
from trtgen.exports.export import Export, is_export
from trtgen.exports.on_cpu import ExportOnCpu
from trtgen.graph.builder import FLOAT32
from trtgen.kernels.layers import NO_WINDOW, BlockBytes, layers_of
from trtgen.models.conventions import Conventions
from trtgen.reporting import log
from trtgen.speculative.draft import DraftProposer, limits_with_draft
from trtgen.speculative.ngram import NGRAM, NgramProposer
from trtgen.speculative.proposer import Proposer

if TYPE_CHECKING:
    from trtgen.executor.cuda.driver import Gpu
    from trtgen.executor.cuda.executor import CudaExecutor, CudaModel


class Loaded(NamedTuple):
    conventions: Conventions
    executor: Executor
    proposer: Proposer | None = None


@dataclass(frozen=True)
class Loader:
    gpu: int | None = None  # None is the CPU
    config: LoadConfig = LoadConfig()  # noqa: RUF009 (it is frozen)
    gpu_lowering: bool = False  # the CPU runs the very graphs that a GPU gets

    @property
    def settings(self) -> Settings:
        """The settings that a build takes too."""
        return Settings(
            dtype=self.config.dtype,
            quantize=self.config.quantize,
            max_context=self.config.max_context,
            max_batch=self.config.max_batch,
        )

    def load(self, model: Any) -> Loaded:
        settings = self.settings
        tokenizer = self.config.tokenizer
        speculate = self.config.speculate
        if not is_export(model):
            if tokenizer is not None:
                raise ArgumentError("tokenizer is for ONNX files and TensorRT engines only.")
            use = partial(self._load_engine, speculate=speculate)
            return load_engine(model, use, settings.dtype, settings.quantize)
        if speculate is not None or settings.dtype or settings.quantize:
            raise ArgumentError(
                "speculate, dtype and quantize are for checkpoints and engine folders, not exports."
            )
        export = Export(model, tokenizer, settings.max_context, settings.max_batch)
        return Loaded(export.conventions, self.executors([export])[0])

    def limits(self, engine: Engine) -> Limits:
        """The load's settings win over the build's."""
        config, built, given = engine.config, engine.manifest, self.settings
        given.check_context(config)
        context, batch = given.max_context or built.max_context, given.max_batch or built.max_batch
        layers = layers_of(config)
        recurrent = any(layer.config.recurrent for layer in layers)
        return Limits(
            int(context or config.max_positions),
            int(batch or DEFAULT_BATCH),
            not context,
            config.longrope_threshold,
            window=2 if recurrent else min(layer.window for layer in layers),
            recurrent=recurrent,
        )

    def executors(
        self, models: Sequence[Engine | Export], limits: Limits | None = None, check: bool = True
    ) -> "list[CpuExecutor | CudaExecutor]":
        """Of a model, and of its draft if it has one. Without `check`, wrong plans run too.

        A draft reads a text late, so it keeps every position, by the model's block tables.
        """
        with ExitStack() as on_failure:
            executors = []
            for model in models:
                executors.append(executor := self._open(model, limits))
                on_failure.callback(executor.close)
            sizes, *drafts = (executor.model.block_bytes for executor in executors)
            sizes = BlockBytes(sizes.full + sum(map(sum, drafts)), sizes.recent)
            wanted, free = executor.limits, executor.free_bytes()
            limits = with_kv_cache(wanted, self.config.kv_cache_memory, sizes, free)
            each = limits, replace(limits, num_hybrid_blocks=limits.blocks, window=NO_WINDOW)
            if limits.max_context < wanted.max_context:
                log.warning(
                    f"max_context is {limits.max_context} and not {wanted.max_context}, as the KV "
                    "cache holds no more. kv_cache_memory can give it more of the memory."
                )
            for model, executor, own in zip(models, executors, each, strict=False):
                with tensorrt.loading(self._is_exact(model)):
                    executor.start(own)
                    if check:  # which may make contexts
                        executor.model.check(executor)
            on_failure.pop_all()
        return executors

    def _load_engine(self, engine: Engine, speculate: Location | None) -> Loaded:
        limits = self.limits(engine)
        if speculate is not None:
            self._refuse_recurrent(engine)
        if speculate is None or speculate == NGRAM:
            (executor,) = self.executors([engine], limits)
            return Loaded(engine.conventions, executor, NgramProposer() if speculate else None)

        def with_draft(draft: Engine) -> Loaded:
            self._refuse_recurrent(draft)
            shared = limits_with_draft(limits, engine, draft)
            if shared.max_context < limits.max_context:
                log.warning(
                    f"max_context is {shared.max_context}, as the draft has no more positions."
                )
            target, drafter = self.executors([engine, draft], shared)
            longrope = draft.config.longrope_threshold < drafter.limits.max_context
            proposer = DraftProposer(drafter, target.vocabulary, longrope)
            return Loaded(engine.conventions, target, proposer)

        try:
            draft = open_engine(speculate)
        except TrtgenError as error:
            raise ArgumentError(f'speculate takes "{NGRAM}" or a draft model. {error}') from error
        return use_engine(draft, with_draft)

    def _refuse_recurrent(self, engine: Engine) -> None:
        if any(layer.recurrent for layer in engine.config.each_layer):
            raise ArgumentError(
                f"speculate cannot be used with {engine.folder}: it has recurrent layers, whose "
                "state cannot take back a rejected draft token."
            )

    def _open(self, model: Engine | Export, limits: Limits | None) -> "CpuExecutor | CudaExecutor":
        if self.gpu is None:
            if isinstance(model, Export):
                return CpuExecutor(ExportOnCpu(model))
            return CpuExecutor(DecoderOnCpu(model, limits or self.limits(model), self.gpu_lowering))
        from trtgen.executor.cuda.decoder import DecoderOnGpu
        from trtgen.executor.cuda.executor import CudaExecutor
        from trtgen.exports.on_gpu import ExportOnGpu

        def load(gpu: "Gpu") -> "CudaModel":
            if isinstance(model, Export):
                return ExportOnGpu(gpu, model)
            return DecoderOnGpu(
                gpu, model, limits or self.limits(model), self.config.kv_cache_memory
            )

        with tensorrt.loading(self._is_exact(model)):
            return CudaExecutor(load, self.gpu, self.config.wait)

    def _is_exact(self, model: Engine | Export) -> bool:
        if isinstance(model, Export):
            return bool(
                self.gpu is not None and model.onnx and model.onnx.pasts[0].dtype == FLOAT32
            )
        return self.gpu is not None and model.dtype == FLOAT32

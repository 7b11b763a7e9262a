"""A draft head's engine: its weights, converted once for one target, in a default folder."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np

from trtgen.engine.checksums import checksums_of
from trtgen.engine.convert import write_weights
from trtgen.engine.folder import WEIGHTS, Engine, is_engine
from trtgen.engine.locations import default_folder, mark_used
from trtgen.engine.manifest import Manifest
from trtgen.engine.packings import NEVER_PACKED, Choice, Packings, recorded
from trtgen.engine.publish import check_destination, publish, writing
from trtgen.engine.rounding import INT8_W8A8
from trtgen.engine.weights import Weights
from trtgen.errors import DamagedEngine, TrtgenError
from trtgen.graph import int8
from trtgen.graph.builder import DTYPES
from trtgen.graph.inputs import Precision, matrix_shapes
from trtgen.graph.packing import INT8
from trtgen.models.draft_heads.checkpoint import DraftHeadCheckpoint
from trtgen.models.draft_heads.config import DraftHeadConfig, Method
from trtgen.models.quantized.arrays import Floats, cast
from trtgen.models.source import fingerprint, locate_checkpoint
from trtgen.reporting import log

T = TypeVar("T")

# A matrix with this many weights is faster in 8 bits.
MIN_ROUNDED_WEIGHTS: dict[Method, float] = {"dflash": 8e6, "eagle3": 12e6, "mtp": 12e6}
NEVER_ROUNDED = (*NEVER_PACKED, "_codebook", "selector_projection")


class DraftHeadEngine:
    """A head's engine folder, opened. Its plans are cached with those of its target."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = manifest = Manifest.read(folder)
        assert isinstance(manifest.spec, DraftHeadConfig) and manifest.checksums
        self.config = manifest.spec
        self.precision = manifest.precision
        path = folder / manifest.data / WEIGHTS
        self.weights = Weights(path, self.config, self.precision, manifest.checksums[WEIGHTS])


def open_draft_head(source: str, method: Method, target: Engine) -> DraftHeadEngine:
    """Open a head's engine, and build it first if it is not current.

    For MTP, `source` is the target's own checkpoint.
    """
    return _Builder(source, method, target).open()


def use_draft_head(head: DraftHeadEngine, target: Engine, use: Callable[[DraftHeadEngine], T]) -> T:
    """Call `use` with the head's engine. If its weights are damaged, rebuild it and retry once."""
    try:
        return use(head)
    except DamagedEngine as error:
        if not error.path.is_relative_to(head.folder):
            raise
        damaged_path = error.path
        log.warning(f"{error.path} is damaged ({error.cause}), so the head is converted again.")
    return use(_Builder(head.manifest.source, head.config.method, target).open(damaged_path))


class _Builder:
    def __init__(self, source: str, method: Method, target: Engine) -> None:
        self._source = source
        self._method = method
        self._target = target
        built = target.manifest
        identity = repr((built.source, built.dtype, built.quantize)).encode()
        own = default_folder(source)
        self.folder = own.with_name(
            f"{own.name}+{method}-{hashlib.sha256(identity).hexdigest()[:16]}"
        )
        # The engine holds a copy of the target's LM head, so it goes stale with the target too.
        self._fingerprint = built.fingerprint
        if method != "mtp":
            self._fingerprint += fingerprint(locate_checkpoint(source))

    def open(self, damaged_path: Path | None = None) -> DraftHeadEngine:
        if engine := self._current(damaged_path):
            mark_used(self.folder)
            return engine
        checkpoint = self._checkpoint()  # A head that does not fit gets no folder.
        check_destination(self.folder)
        with writing(self.folder):
            if engine := self._current(damaged_path):  # Another process has built it meanwhile.
                return engine
            publish(self.folder, lambda data: self._write(data, checkpoint))
            return DraftHeadEngine(self.folder)

    def _current(self, damaged_path: Path | None) -> DraftHeadEngine | None:
        if not is_engine(self.folder):
            return None
        with suppress(DamagedEngine):
            engine = DraftHeadEngine(self.folder)
            is_damaged = damaged_path == self.folder / engine.manifest.data / WEIGHTS
            if engine.manifest.fingerprint == self._fingerprint and not is_damaged:
                return engine
        return None

    def _checkpoint(self) -> DraftHeadCheckpoint:
        if self._method == "mtp":
            self._check_target_source()
        return DraftHeadCheckpoint(self._source, self._method, _TargetWeights(self._target))

    def _check_target_source(self) -> None:
        reason = f'speculate="mtp" reads the checkpoint that {self._target.folder} was built from'
        try:
            found = fingerprint(locate_checkpoint(self._source))
        except TrtgenError as error:
            raise TrtgenError(f"{reason}. {error}") from error
        if self._target.checksummed and found != self._fingerprint:
            raise TrtgenError(f"{reason}, and {self._source} has changed. Build the engine again.")

    def _write(self, data: Path, checkpoint: DraftHeadCheckpoint) -> Manifest:
        config = checkpoint.config
        dtype = self._target.manifest.dtype
        if dtype == "float16" and checkpoint.stored_dtype == DTYPES["bfloat16"]:
            dtype = "bfloat16"  # Such a head's activations can overflow FP16.
        packings = {} if dtype == "float32" else _rounded_matrices(config)
        choice = Choice(Precision(DTYPES[dtype], packings), kept={}, notice=None)
        offsets = write_weights(data / WEIGHTS, checkpoint, choice)
        return Manifest(
            source=self._source,
            fingerprint=self._fingerprint,
            dtype=dtype,
            packings=recorded(packings, config),
            max_context=None,
            max_batch=None,
            spec=config,
            generation={},
            chat_template=None,
            special_tokens={},
            data=data.name,
            offsets=offsets,
            checksums={WEIGHTS: checksums_of(data / WEIGHTS)},
        )


class _TargetWeights:
    """The target's embedding and LM head, from its engine, whose checkpoint may be gone."""

    def __init__(self, engine: Engine) -> None:
        self.config = engine.config
        self._engine = engine

    def matrix(self, module: str) -> Callable[[slice], Floats]:
        weights = self._engine.weights
        precision = self._engine.precision
        stored_as = "embedding" if self.config.tied else module
        num_rows, width = matrix_shapes(self.config)[stored_as]
        names = precision.matrix_tensors(stored_as, num_rows, width)
        parts = {part: weights[f"{stored_as}.{part}"] for part in names}
        packing = precision.packings.get(stored_as)
        # The LM head is stored minus its mean row, and if it is packed, with scaled columns.
        is_lm_head = module == "head" or self.config.tied
        mean = cast(weights["head.mean"]) if is_lm_head else np.float32(0)
        scales = weights["head.column_scales"] if is_lm_head and packing else np.float32(1)

        def read_rows(rows: slice) -> Floats:
            stored = (
                packing.dequantize(parts, width, rows) if packing else cast(parts["weight"][rows])
            )
            return stored * scales + mean

        return read_rows


def _rounded_matrices(config: DraftHeadConfig) -> Packings:
    packings = Packings()
    for module, (num_rows, num_columns) in matrix_shapes(config).items():
        if num_rows * num_columns < MIN_ROUNDED_WEIGHTS[config.method]:
            continue
        if num_columns % int8.PER_WORD or module.endswith(NEVER_ROUNDED):
            continue
        # DFlash's layers always run a block of tokens, so TensorRT's INT8 GEMV cannot serve them.
        runs_on_blocks = config.method == "dflash" and module.startswith("layers.")
        packings[module] = INT8_W8A8 if runs_on_blocks else INT8
    return packings

"""The manifest of an engine folder. engines/README.md describes the format."""

import json
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import msgspec

from trtgen.engine.checksums import checksum, reading
from trtgen.engine.packings import check_record, from_record, rounded_packings
from trtgen.engine.rounding import FORMATS
from trtgen.engine.weights import layout
from trtgen.errors import ArgumentError, DamagedEngine, TrtgenError, whole_number
from trtgen.graph.builder import DTYPES
from trtgen.graph.inputs import Precision
from trtgen.graph.packing import Packing
from trtgen.models.config import ModelConfig
from trtgen.models.draft_heads.config import DraftHeadConfig

MANIFEST = "trtgen.json"
FORMAT = 2
DATA = re.compile(r"data-[0-9a-f]{32}")
MAX_BATCH = 1024
SIZES = ("vocabulary", "max_positions", "hidden", "heads", "kv_heads", "head_dim", "query_period")


@dataclass(frozen=True)
class Settings:
    """What a user chose for a build. None leaves the choice to trtgen."""

    dtype: str | None = None
    quantize: str | None = None
    max_context: int | None = None
    max_batch: int | None = None

    def __post_init__(self) -> None:
        if self.dtype not in (None, *DTYPES):
            raise ArgumentError(
                f"dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r:.80}."
            )
        if self.quantize not in (None, *FORMATS):
            raise ArgumentError(
                f"quantize must be one of {', '.join(FORMATS)}, not {self.quantize!r:.80}."
            )
        if self.max_batch is not None:
            whole_number("max_batch", self.max_batch, 1, MAX_BATCH)

    def check_context(self, spec: ModelConfig) -> None:
        if self.max_context is not None:
            whole_number("For this model, max_context", self.max_context, 2, spec.max_positions)


@dataclass(frozen=True, kw_only=True)
class Manifest:
    source: str  # the checkpoint: a hub id or an absolute path
    fingerprint: str  # of the checkpoint's files
    dtype: str
    dtype_chosen: bool = False  # by the user
    quantize: str | None = None
    packings: dict[str, Packing] | None = None  # format 1 has those that `quantize` gives
    max_context: int | None  # None unless the user set it, though format 1 always has both
    max_batch: int | None
    spec: ModelConfig
    generation: dict[str, Any]  # the checkpoint's generation config
    chat_template: str | None
    special_tokens: dict[str, Any]  # such as bos_token, for the template
    data: str  # the subfolder with the weights, tokenizer and reference values
    offsets: dict[str, int]  # of each weight in the weights file
    checksums: dict[str, list[str]] | None = None  # of each file in `data`. Format 1 has none.

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / MANIFEST
        if not path.exists():
            raise TrtgenError(f"{folder} is not an engine folder: it has no {MANIFEST}.")
        with reading(path):
            content = path.read_bytes()
        try:
            fields = msgspec.convert(json.loads(content), dict[str, Any])
            version = whole_number("format", fields.pop("format", None), 1)
            manifest = cls._parse(fields, version) if version <= FORMAT else None
        except (TrtgenError, ValueError, KeyError, msgspec.ValidationError) as error:
            raise DamagedEngine(path, str(error)) from error
        if manifest is None:
            raise TrtgenError(
                f"{path} has engine format {version}, with fields that this trtgen does not know. "
                "Upgrade trtgen, or build the engine again."
            )
        return manifest

    @classmethod
    def _parse(cls, fields: dict[str, Any], version: int) -> Self | None:
        """None if there is a field that we would ignore, as a later release may add one."""
        stated = fields.pop("checksum", None)
        if (version > 1 or "checksums" in fields) and stated != _checksum_of(fields):
            raise ValueError("it fails its checksum")
        typed = msgspec.convert(fields, cls)
        config_class = DraftHeadConfig if "method" in fields["spec"] else ModelConfig
        replace(typed, spec=msgspec.convert(fields["spec"], config_class))._validate()
        if version == 1:  # it says whether scores need FP32, which they now always have
            fields["spec"].pop("large_scores", None)
        try:
            if record := fields.get("packings"):
                fields["packings"] = {module: Packing(**own) for module, own in record.items()}
            return cls(spec=config_class.from_json(fields.pop("spec")), **fields)
        except TypeError:
            return None

    def to_bytes(self) -> bytes:
        fields = json.loads(json.dumps(asdict(self)))  # as `read` will see them
        header = {"format": FORMAT, "checksum": _checksum_of(fields)}
        return json.dumps(header | fields, indent=1).encode()

    @property
    def precision(self) -> Precision:
        spec, dtype = self.spec, DTYPES[self.dtype]
        if self.packings is None:
            return Precision(dtype, rounded_packings(spec, self.dtype, self.quantize))
        return Precision(dtype, from_record(self.packings, spec))

    def _validate(self) -> None:
        spec = self.spec
        Settings(self.dtype, self.quantize, self.max_context, self.max_batch).check_context(spec)
        if not DATA.fullmatch(self.data):
            raise ValueError(f"data must name a data folder beside it, not {self.data!r:.80}")
        _validate_spec(spec)
        check_record(self.packings or {}, spec)
        if self.offsets != layout(spec, self.precision)[0]:
            raise ValueError("the offsets do not fit the spec and the precision")


def _validate_spec(spec: ModelConfig) -> None:
    whole_number("layers", spec.layers, 1)
    lists: dict[str, Any] = {"attention_scales": spec.attention_scales, **spec.by_layer}
    for name, values in lists.items():
        if len(values) != spec.layers:
            raise ValueError(f"{name} must have a value for each of the layers")
    if unknown := [n for n in spec.by_layer if not isinstance(getattr(spec, n, None), int)]:
        raise ValueError(f"by_layer cannot hold {unknown[0]!r:.80}")
    for name, values in spec.by_layer.items():
        if isinstance(getattr(spec, name), bool) and not set(values) <= {True, False}:
            raise ValueError(f"{name} must be true or false in each layer")
    if spec.sliding_layers:
        whole_number("sliding_window", spec.sliding_window, 1)
    for name, size in asdict(spec.delta).items() if spec.delta else ():
        whole_number(name, size, 1)
    if spec.experts:
        whole_number("chosen", spec.experts.chosen, 1, spec.experts.count)
    cached = set()  # of the two kinds of layer, sliding and full
    for index, layer in enumerate(spec.each_layer):
        for name in SIZES:
            whole_number(name, getattr(layer, name), 1)
        whole_number("intermediate", layer.intermediate, 0 if layer.sparse and spec.experts else 1)
        if layer.heads % layer.kv_heads:
            raise ValueError("heads must be a multiple of kv_heads")
        if layer.recurrent and not spec.delta:
            raise ValueError("a recurrent layer needs delta")
        if layer.shares_kv and (index in spec.sliding_layers) not in cached:
            raise ValueError("shares_kv needs an earlier layer with the same window")
        cached.add(index in spec.sliding_layers)
    for rope in spec.ropes.values():
        pairs = len(rope.frequencies)
        long_pairs = pairs if rope.threshold is None else len(rope.long_frequencies or ())
        if not 0 < pairs == long_pairs <= max(s.head_dim for s in spec.each_layer) // 2:
            raise ValueError("the rope's frequencies do not fit head_dim")


def _checksum_of(fields: dict[str, Any]) -> str:
    """Of the values alone, so that other line ends or indentation are no damage."""
    return checksum(json.dumps(fields, sort_keys=True).encode())

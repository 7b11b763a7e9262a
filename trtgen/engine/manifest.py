"""The manifest of an engine folder. docs/contributing/engine-format.md describes it."""

import json
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import msgspec

from trtgen.engine.checksums import checksum, reading
from trtgen.engine.packings import check_record, from_record, rounded_packings
from trtgen.engine.rounding import FORMATS
from trtgen.engine.validation import validate_config
from trtgen.engine.weights import layout
from trtgen.errors import ArgumentError, DamagedEngine, TrtgenError, whole_number
from trtgen.graph.builder import DTYPES
from trtgen.graph.inputs import Precision
from trtgen.graph.packing import Packing
from trtgen.models.config import ModelConfig
from trtgen.models.draft_heads.config import DraftHeadConfig
from trtgen.models.encoders.config import EncoderConfig

MANIFEST = "trtgen.json"
FORMAT = 2
DATA = re.compile(r"data-[0-9a-f]{32}")  # The name of a data folder.
MAX_BATCH = 1024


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

    def check_context(self, config: ModelConfig) -> None:
        if self.max_context is not None:
            whole_number("For this model, max_context", self.max_context, 2, config.max_positions)


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The content of trtgen.json. Engine folders store these fields by name."""

    source: str  # The checkpoint: a hub id or an absolute path.
    fingerprint: str  # A hash of the content of the checkpoint's files.
    model_type: str | None = None  # From the checkpoint's config.json. Older engines lack it.
    dtype: str
    dtype_chosen: bool = False  # True if the user gave the dtype.
    quantize: str | None = None
    # The packing of each quantized matrix. Format 1 has None, and `quantize` implies its packings.
    packings: dict[str, Packing] | None = None
    w8a8_error: float = 0.0  # How far 8-bit activations moved the reference logits in the build.
    max_context: int | None  # None unless the user set it, though format 1 always has both.
    max_batch: int | None
    spec: ModelConfig  # The architecture. It has nothing to do with speculation.
    # The vision encoder, which is stored only if there is one.
    encoder: EncoderConfig | None = None
    generation: dict[str, Any]  # The checkpoint's generation config.
    chat_template: str | None
    special_tokens: dict[str, Any]  # The chat template gets these, such as bos_token.
    data: str  # The subfolder with the weights, tokenizer and reference values.
    offsets: dict[str, int]  # Where each tensor starts in the weights file.
    # The checksums of each file in `data`. Format 1 has none.
    checksums: dict[str, list[str]] | None = None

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
        """Validate the fields. Return None if one is unknown, as a later release may add some."""
        stated_checksum = fields.pop("checksum", None)
        if (version > 1 or "checksums" in fields) and stated_checksum != _checksum_of(fields):
            raise ValueError("it fails its checksum")
        typed = msgspec.convert(fields, cls)
        config_class = DraftHeadConfig if "method" in fields["spec"] else ModelConfig
        replace(typed, spec=msgspec.convert(fields["spec"], config_class))._validate()
        if version == 1:  # Its flag for FP32 attention scores is obsolete, as all scores are FP32.
            fields["spec"].pop("large_scores", None)
        try:
            if record := fields.get("packings"):
                fields["packings"] = {module: Packing(**entry) for module, entry in record.items()}
            if encoder := fields.get("encoder"):
                fields["encoder"] = EncoderConfig(**encoder)
            return cls(spec=config_class.from_json(fields.pop("spec")), **fields)
        except TypeError:
            return None

    def to_bytes(self) -> bytes:
        # These are the fields as `read` will see them.
        fields = json.loads(json.dumps(asdict(self)))
        # Unused features leave no field, as earlier releases refuse one that they do not know.
        if self.encoder is None:
            del fields["encoder"]
        if not any(each.quantizes_activations for each in (self.packings or {}).values()):
            del fields["w8a8_error"]
            for packing in (fields["packings"] or {}).values():
                del packing["quantizes_activations"]
        header = {"format": FORMAT, "checksum": _checksum_of(fields)}
        return json.dumps(header | fields, indent=1).encode()

    @property
    def precision(self) -> Precision:
        dtype = DTYPES[self.dtype]
        if self.packings is None:
            return Precision(dtype, rounded_packings(self.spec, self.dtype, self.quantize))
        return Precision(dtype, from_record(self.packings, self.spec))

    def _validate(self) -> None:
        config = self.spec
        Settings(self.dtype, self.quantize, self.max_context, self.max_batch).check_context(config)
        if not DATA.fullmatch(self.data):
            raise ValueError(f"data must name a data folder beside it, not {self.data!r:.80}")
        validate_config(config)
        check_record(self.packings or {}, config)
        offsets, _ = layout(config, self.precision)
        if self.offsets != offsets:
            raise ValueError("the offsets do not fit the spec and the precision")


def _checksum_of(fields: dict[str, Any]) -> str:
    """Hash the values alone, so that changed line ends or indentation do not count as damage."""
    return checksum(json.dumps(fields, sort_keys=True).encode())

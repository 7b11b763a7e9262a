"""The manifest of an engine folder. engines/README.md describes the format."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from trtgen.errors import TrtgenError
from trtgen.models.source import read_json
from trtgen.models.spec import Spec

MANIFEST = "trtgen.json"
FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Manifest:
    source: str  # the checkpoint: a hub id or an absolute path
    fingerprint: str  # of the checkpoint's files
    dtype: str
    quantize: str | None = None
    max_context: int
    max_batch: int
    spec: Spec
    generation: dict[str, Any]  # the checkpoint's generation config
    chat_template: str | None
    special_tokens: dict[str, str]  # such as bos_token, for the template
    data: str  # the subfolder with the weights, tokenizer and reference values
    offsets: dict[str, int]  # of each weight in the weights file

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / MANIFEST).exists():
            raise TrtgenError(f"{folder} is not an engine folder: it has no {MANIFEST}.")
        fields = read_json(folder / MANIFEST)
        version = fields.pop("format", None)
        if version != FORMAT:
            raise TrtgenError(
                f"{folder} has engine format {version}, and this trtgen reads format {FORMAT}. "
                "Upgrade trtgen, or build the engine again."
            )
        try:
            return cls(spec=Spec.from_json(fields.pop("spec")), **fields)
        except (KeyError, TypeError) as error:
            raise damaged(folder, error) from error

    def to_bytes(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode()


def damaged(folder: Path, cause: object) -> TrtgenError:
    return TrtgenError(f"The engine in {folder} is damaged ({cause}). Build it again.")

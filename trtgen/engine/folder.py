"""Opening an engine folder."""

import json
from pathlib import Path

import msgspec
import numpy as np

from trtgen.engine.checksums import read_checked
from trtgen.engine.manifest import MANIFEST, Manifest
from trtgen.engine.reference import Reference
from trtgen.engine.weights import Weights
from trtgen.errors import DamagedEngine, TrtgenError
from trtgen.models.conventions import Conventions
from trtgen.models.draft_heads.config import DraftHeadConfig

WEIGHTS, TOKENIZER, REFERENCE = "weights.bin", "tokenizer.json", "reference.safetensors"
PLANS = "plans"


class Engine:
    """An engine folder, opened. It stays usable when the folder is built again meanwhile.

    It is `automatic` if trtgen found it for a checkpoint, and so may build it again.
    """

    def __init__(self, folder: Path, automatic: bool = False) -> None:
        self.folder, self.plans, self.automatic = folder, folder / PLANS, automatic
        while True:
            manifest = Manifest.read(folder)
            try:
                self._open(manifest)
                return
            except DamagedEngine:
                if Manifest.read(folder).data == manifest.data:  # else a build has replaced it
                    raise

    def _open(self, manifest: Manifest) -> None:
        if isinstance(manifest.spec, DraftHeadConfig):
            raise TrtgenError(
                f"{self.folder} holds a converted draft head. "
                f"To use the head, give its checkpoint as speculate: {manifest.source}"
            )
        self.manifest, self.data = manifest, self.folder / manifest.data
        self.config, self.vocabulary = manifest.spec, manifest.spec.vocabulary
        self.precision, self.dtype = manifest.precision, manifest.precision.dtype
        self.checksummed, checksums = manifest.checksums is not None, manifest.checksums or {}
        if not self.checksummed:
            tokenizer = _format1_tokenizer(self.data / TOKENIZER, manifest)
        elif TOKENIZER in checksums:
            tokenizer = read_checked(self.data / TOKENIZER, checksums[TOKENIZER])
        else:
            tokenizer = None
        self.conventions = Conventions(
            str(self.folder),
            manifest.generation,
            tokenizer,
            manifest.chat_template,
            manifest.special_tokens,
        )
        self.weights = Weights(
            self.data / WEIGHTS, self.config, self.precision, checksums.get(WEIGHTS)
        )
        self.reference = _reference(
            self.data / REFERENCE, checksums.get(REFERENCE), self.vocabulary
        )


def is_engine(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def _reference(path: Path, checksums: list[str] | None, vocabulary: int) -> Reference:
    try:
        tokens, columns, logits = reference = Reference.from_bytes(read_checked(path, checksums))
        ids = np.concatenate([tokens, columns])
        fits = logits.shape == (*tokens.shape, *columns.shape) and tokens.size > 1
        if fits and ids.dtype == np.int64 and ids.min() >= 0 and ids.max() < vocabulary:
            return reference
    except (TypeError, ValueError) as error:
        raise DamagedEngine(path, str(error)) from error
    raise DamagedEngine(path, "it does not fit the model")


def _format1_tokenizer(path: Path, manifest: Manifest) -> bytes | None:
    """Format 1 knows its tokenizer only by the chat template and special tokens it came with."""
    if not (path.exists() or manifest.special_tokens or manifest.chat_template):
        return None
    content = read_checked(path, None)
    try:
        msgspec.json.decode(content, type=msgspec.Raw)
    except msgspec.DecodeError as error:
        raise DamagedEngine(path, str(error)) from error
    for name, token in manifest.special_tokens.items():
        if isinstance(token, str) and json.dumps(token, ensure_ascii=False).encode() not in content:
            raise DamagedEngine(path, f"it lacks the model's {name}, {token!r:.80}")
    return content

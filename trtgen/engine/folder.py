"""Opening an engine folder."""

import json
from pathlib import Path

import msgspec
import numpy as np

from trtgen.engine.checksums import read_checked
from trtgen.engine.encoder import open_encoder
from trtgen.engine.manifest import MANIFEST, Manifest
from trtgen.engine.reference import Reference
from trtgen.engine.weights import Weights
from trtgen.errors import DamagedEngine, TrtgenError
from trtgen.models.conventions import Conventions
from trtgen.models.draft_heads.config import DraftHeadConfig

WEIGHTS = "weights.bin"
TOKENIZER = "tokenizer.json"
REFERENCE = "reference.safetensors"
PLANS = "plans"


class Engine:
    """An open engine folder. It stays usable even if a build replaces the folder's content.

    An engine is `automatic` if the user named a checkpoint and not this folder. trtgen may then
    build it again.
    """

    def __init__(self, folder: Path, automatic: bool = False) -> None:
        self.folder = folder
        self.plans = folder / PLANS
        self.automatic = automatic
        while True:
            manifest = Manifest.read(folder)
            try:
                self._open(manifest)
                return
            except DamagedEngine:
                # If a build has replaced the data meanwhile, nothing is damaged: try again.
                if Manifest.read(folder).data == manifest.data:
                    raise

    def _open(self, manifest: Manifest) -> None:
        if isinstance(manifest.spec, DraftHeadConfig):
            raise TrtgenError(
                f"{self.folder} holds a converted draft head. "
                f"To use the head, give its checkpoint as speculate: {manifest.source}"
            )
        self.manifest = manifest
        self.data = self.folder / manifest.data
        self.config = manifest.spec
        self.vocabulary = manifest.spec.vocabulary
        self.precision = manifest.precision
        self.dtype = self.precision.dtype
        self.checksummed = manifest.checksums is not None  # Format 1 has no checksums.
        checksums = manifest.checksums or {}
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
        self.encoder_weights = None
        if manifest.encoder:
            self.encoder_weights = open_encoder(self.data, manifest.encoder, self.dtype, checksums)
        self.reference = _read_reference(
            self.data / REFERENCE, checksums.get(REFERENCE), self.vocabulary
        )


def is_engine(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def _read_reference(path: Path, checksums: list[str] | None, vocab_size: int) -> Reference:
    try:
        reference = Reference.from_bytes(read_checked(path, checksums))
        tokens, columns, logits = reference
        ids = np.concatenate([tokens, columns])
        shapes_fit = logits.shape == (*tokens.shape, *columns.shape) and tokens.size > 1
        if shapes_fit and ids.dtype == np.int64 and ids.min() >= 0 and ids.max() < vocab_size:
            return reference
    except (TypeError, ValueError) as error:
        raise DamagedEngine(path, str(error)) from error
    raise DamagedEngine(path, "it does not fit the model")


def _format1_tokenizer(path: Path, manifest: Manifest) -> bytes | None:
    """Read a tokenizer that has no checksum. It must be JSON and hold the special tokens."""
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

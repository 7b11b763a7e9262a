"""A checkpoint as transformers and PEFT run it, which engines are compared with."""

import importlib.util
import tempfile
from pathlib import Path
from typing import Any

from trtgen.errors import TrtgenError
from trtgen.models.checkpoint import Checkpoint
from trtgen.models.source import ADAPTER_CONFIG, has_adapter, locate_base


def load_original(folder: Path) -> Any:
    """transformers' model in FP32. PEFT runs its adapter, if it has one, without merging it."""
    for package in ("torch", "peft") if has_adapter(folder) else ("torch",):
        if importlib.util.find_spec(package) is None:
            raise TrtgenError(f"Running the original needs {package}. Run: pip install {package}")
    try:
        return _load_adapted(folder) if has_adapter(folder) else _load(folder)
    except (OSError, RuntimeError, ValueError) as error:
        raise TrtgenError(f"transformers cannot load {folder}: {error}") from error


def _load(folder: Path) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",  # the others may leave out a cap on the scores
        trust_remote_code=False,
        weights_only=True,
    )


def _load_adapted(folder: Path) -> Any:
    from peft import PeftModel

    vocabulary = Checkpoint(str(folder)).spec.vocabulary
    base = locate_base(folder)
    model = _load_without_adapter(base) if has_adapter(base) else _load(base)
    if vocabulary != model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)  # the adapter fills them
    return PeftModel.from_pretrained(model, str(folder), torch_device="cpu").get_base_model()


def _load_without_adapter(folder: Path) -> Any:
    """transformers attaches any adapter that it sees, before the vocabulary can be resized."""
    with tempfile.TemporaryDirectory() as links:
        for path in folder.absolute().iterdir():
            if path.name != ADAPTER_CONFIG:
                Path(links, path.name).symlink_to(path)
        return _load(Path(links))

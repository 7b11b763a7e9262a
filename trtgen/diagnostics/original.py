"""A checkpoint as transformers and PEFT run it, which engines are compared with."""

import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from trtgen.errors import TrtgenError
from trtgen.models.catalog import describe
from trtgen.models.checkpoint import Checkpoint
from trtgen.models.quantized.catalog import split_config
from trtgen.models.source import ADAPTER_CONFIG, CONFIG, has_adapter, locate_base, read_json
from trtgen.models.tensors import stored_tensors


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
    """Quantized weights are widened here, as transformers would need their maker's library."""
    import torch
    import transformers
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

    # Any other attention may leave out a cap on the scores.
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    fields, quantization = split_config(read_json(folder / CONFIG))
    own_class: Any = None
    if fields.get("model_type") == "mistral3":  # transformers does not list it as a causal LM
        own_class = transformers.Mistral3ForConditionalGeneration
    if quantization is None:
        return (own_class or AutoModelForCausalLM).from_pretrained(
            folder, trust_remote_code=False, weights_only=True, **options
        )
    family, _ = describe(fields)
    tensors = quantization.widened(stored_tensors(folder), family)
    state = {n: torch.from_numpy(np.array(read(), "f4", order="C")) for n, read in tensors.items()}
    config = CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    model = own_class or MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return model.from_pretrained(None, config=config, state_dict=state, **options)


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

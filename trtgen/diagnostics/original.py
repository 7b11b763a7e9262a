"""A checkpoint as transformers and PEFT run it, which engines are compared with."""

import importlib.util
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trtgen.engine.manifest import Manifest
from trtgen.engine.packings import choose
from trtgen.engine.rounding import rounded
from trtgen.errors import TrtgenError
from trtgen.graph.packing import INT8
from trtgen.models.catalog import describe
from trtgen.models.checkpoint import Checkpoint
from trtgen.models.quantized.arrays import Floats, blocks, cast
from trtgen.models.quantized.catalog import split_config
from trtgen.models.source import ADAPTER_CONFIG, CONFIG, has_adapter, locate_base, read_json
from trtgen.models.tensors import stored_tensors

Changes = Iterable[tuple[str, Floats]]  # what to add to stored tensors, named without their prefix


def load_original(folder: Path, rounded_as: Manifest | None = None) -> Any:
    """transformers' model in FP32. PEFT runs its adapter, if it has one, without merging it.

    With `rounded_as`, it has the values of the matrices that such an engine rounds to int4 or fp8.
    """
    for package in ("torch", "peft") if has_adapter(folder) else ("torch",):
        if importlib.util.find_spec(package) is None:
            raise TrtgenError(f"Running the original needs {package}. Run: pip install {package}")
    try:
        changes = _rounding_errors(folder, rounded_as) if rounded_as else ()
        return _load_adapted(folder, changes) if has_adapter(folder) else _load(folder, changes)
    except (OSError, RuntimeError, ValueError) as error:
        raise TrtgenError(f"transformers cannot load {folder}: {error}") from error


def _rounding_errors(folder: Path, manifest: Manifest) -> Iterator[tuple[str, Floats]]:
    """The checkpoint is rounded anew, so a fault in the engine's own weights still shows."""
    checkpoint = Checkpoint(str(folder))
    precision, kept, _ = choose(checkpoint, manifest.dtype, manifest.quantize)
    for module, packing in precision.packings.items():
        if packing != INT8 and module not in kept:
            matrix = cast(checkpoint.read(name := f"{module}.weight"))
            parts = (rounded(matrix[rows], packing) for rows in blocks(*matrix.shape))
            values = np.concatenate([packing.widen(own, matrix.shape[1]) for own in parts])
            yield from checkpoint.as_stored(name, values - matrix).items()


def _load(folder: Path, changes: Changes) -> Any:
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
    if quantization is None and not changes:
        return (own_class or AutoModelForCausalLM).from_pretrained(
            folder, trust_remote_code=False, weights_only=True, **options
        )
    family, _ = describe(fields)
    tensors = stored_tensors(folder)
    tensors = quantization.widened(tensors, family) if quantization else tensors
    arrays = {
        family.bare(name): np.array(read(), "f4", order="C") for name, read in tensors.items()
    }
    for name, change in changes:
        arrays[name] += change
    state = {name: torch.from_numpy(arrays[family.bare(name)]) for name in tensors}
    hf_config = CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    model = own_class or MODEL_FOR_CAUSAL_LM_MAPPING[type(hf_config)]
    if not isinstance(hf_config, model.config_class):  # the class is only the text model
        hf_config = hf_config.get_text_config()
    return model.from_pretrained(None, config=hf_config, state_dict=state, **options)


def _load_adapted(folder: Path, changes: Changes) -> Any:
    from peft import PeftModel

    vocabulary = Checkpoint(str(folder)).config.vocabulary
    base = locate_base(folder)
    model = (_load_without_adapter if has_adapter(base) else _load)(base, changes)
    if vocabulary != model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)  # the adapter fills them
    return PeftModel.from_pretrained(model, str(folder), torch_device="cpu").get_base_model()


def _load_without_adapter(folder: Path, changes: Changes) -> Any:
    """transformers attaches any adapter that it sees, before the vocabulary can be resized."""
    with tempfile.TemporaryDirectory() as links:
        for path in folder.absolute().iterdir():
            if path.name != ADAPTER_CONFIG:
                Path(links, path.name).symlink_to(path)
        return _load(Path(links), changes)

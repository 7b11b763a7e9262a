"""A checkpoint as transformers and PEFT run it in FP32, which engines are compared with.

The model holds the weights of one decoder layer at a time. A layer's weights are read from the
checkpoint just before the layer runs, and are dropped after it.
"""

import importlib.util
import re
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from trtgen.engine.manifest import Manifest
from trtgen.engine.packings import choose
from trtgen.engine.rounding import rounded
from trtgen.errors import TrtgenError
from trtgen.graph.packing import INT8
from trtgen.models.adapter import Adapter
from trtgen.models.catalog import describe
from trtgen.models.checkpoint import Checkpoint
from trtgen.models.quantized.arrays import Floats, blocks, cast
from trtgen.models.quantized.catalog import split_config
from trtgen.models.source import has_adapter, locate_base, read_config
from trtgen.models.tensors import stored_tensors

# The start of a layer's tensor names, after the family's prefix.
LAYER_NAME = re.compile(r"(?:layers|h)\.(\d+)\.")
# Only in Gemma 4 are the experts a module of the layer itself.
GEMMA4_EXPERT = re.compile(r"(.*layers\.\d+\.experts\.)0\.down_proj\.weight")


def load_original(
    folder: Path, rounded_as: Manifest | None = None, with_encoder: bool = False
) -> Any:
    """Return transformers' model. PEFT runs the checkpoint's adapter, without merging it.

    With `rounded_as`, the matrices that such an engine rounds to int4 or fp8 are rounded alike.
    Only `with_encoder` is the model sure to have its vision encoder.
    """
    is_adapted = has_adapter(folder)
    packages = ("torch", "peft") if is_adapted else ("torch",)
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise TrtgenError(f"Running the original needs {package}. Run: pip install {package}")

    rounding = _Rounding(folder, rounded_as) if rounded_as else None
    base = locate_base(folder)
    with _naming_the_checkpoint(folder):
        if not is_adapted:
            return _load_lazily(_Reader(base, rounding, with_encoder))
        # PEFT finds an adapter's modules only in the class that the adapter was trained on.
        is_text_only = Adapter(folder).was_trained_on_text_model
        reader = _Reader(base, rounding, with_encoder=not is_text_only)
        adapted = _with_adapter(_load_lazily(reader, keep_vectors=True), folder)
        if not (with_encoder and is_text_only):
            return adapted
        model = _load_lazily(_Reader(base, rounding, with_encoder=True))
        model.set_decoder(adapted.get_decoder())
        model.set_output_embeddings(adapted.get_output_embeddings())
        return model


def _load_lazily(reader: "_Reader", keep_vectors: bool = False) -> Any:
    """Load a model whose layers read their weights when they run."""
    model = reader.load_without_layers()
    for index, module in enumerate(decoder_layers(model)):
        layer = _LazyLayer(module, reader, index)
        if keep_vectors:  # PEFT writes an adapter's biases into them.
            layer.keep_vectors()
    return model


def decoder_layers(model: Any) -> Any:
    """Return the ModuleList that holds the model's decoder layers."""
    import torch

    modules = model.get_decoder().modules()
    return next(module for module in modules if isinstance(module, torch.nn.ModuleList))


class _Rounding:
    """The errors that `quantize` adds to a checkpoint's matrices.

    The checkpoint is rounded anew, so a fault in the engine's own weights still shows.
    """

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._checkpoint = Checkpoint(str(folder))
        precision, kept, _ = choose(self._checkpoint, manifest.dtype, manifest.quantize)
        self._packings = {
            f"{module}.weight": packing
            for module, packing in precision.packings.items()
            if packing != INT8 and module not in kept
        }

    def add_to(self, arrays: dict[str, Floats], stored: Container[str]) -> None:
        """Add the errors to `arrays`, which are some of the `stored` tensors.

        Both go by their names without a prefix.
        """
        checkpoint = self._checkpoint
        for name, packing in self._packings.items():
            sources = checkpoint.family.stored_names(name, checkpoint.config, stored)
            if arrays.keys().isdisjoint(sources):
                continue
            matrix = cast(checkpoint.read(name))
            packed = (rounded(matrix[rows], packing) for rows in blocks(*matrix.shape))
            values = np.concatenate([packing.dequantize(rows, matrix.shape[1]) for rows in packed])
            for source, error in checkpoint.as_stored(name, values - matrix).items():
                if source in arrays:
                    arrays[source] += error


class _Reader:
    """Loads parts of a checkpoint with `from_pretrained`, which renames and fuses its tensors.

    Quantized weights are widened first, as transformers would need their maker's library.
    """

    def __init__(self, folder: Path, rounding: _Rounding | None, with_encoder: bool) -> None:
        self._folder = folder
        self._rounding = rounding
        fields, quantization = split_config(read_config(folder))
        self._family, _ = describe(fields)
        self._model_class, self._hf_config = _class_and_config(fields, with_encoder)

        self._tensors = stored_tensors(folder)
        if quantization:
            self._tensors = quantization.widened(self._tensors, self._family)
        self._names_by_layer: dict[int | None, list[str]] = defaultdict(list)
        for name in self._tensors:
            self._names_by_layer[_layer_of(self._family.bare(name))].append(name)
        self._outside_layers = self._read_tensors(layer=None)  # Such as the embedding and the head.

    def load_without_layers(self) -> Any:
        """Load the model with all of its decoder layers on the meta device."""
        return self._load_model(layer=None)

    def load_layer(self, layer: int) -> Any:
        """Load one decoder layer, as a module."""
        with _naming_the_checkpoint(self._folder):
            return decoder_layers(self._load_model(layer))[layer]

    def _read_tensors(self, layer: int | None) -> dict[str, Any]:
        import torch

        bare = self._family.bare
        names = self._names_by_layer[layer]
        arrays = {bare(name): np.array(self._tensors[name](), "f4", order="C") for name in names}
        if self._rounding:
            self._rounding.add_to(arrays, stored=set(map(bare, self._tensors)))
        return _with_fused_experts({name: torch.from_numpy(arrays[bare(name)]) for name in names})

    def _load_model(self, layer: int | None) -> Any:
        """Load the model with real weights in only this layer, and outside the layers."""
        import torch

        model_class = self._model_class
        left_out = {}

        def init(model: Any, *arguments: Any, **options: Any) -> None:
            # transformers would fill each layer that has no tensors with random weights.
            model_class.__init__(model, *arguments, **options)
            layers = decoder_layers(model)
            for index in range(len(layers)):
                if index != layer:
                    left_out[index] = layers[index]
                    layers[index] = torch.nn.Identity()

        # transformers finds its rules for converting tensors by the class's name and module.
        members = {"__init__": init, "__module__": model_class.__module__}
        pruned_class: Any = type(model_class.__name__, (model_class,), members)
        state_dict = dict(self._outside_layers)
        if layer is not None:
            state_dict |= self._read_tensors(layer)
        with _quietly():
            model, report = pruned_class.from_pretrained(
                None,
                config=self._hf_config,
                state_dict=state_dict,
                dtype=torch.float32,
                attn_implementation="eager",  # Any other attention may leave out a soft cap.
                output_loading_info=True,
            )
        if report["missing_keys"]:
            raise ValueError(f"it finds no tensor for {min(report['missing_keys'])}")
        model.__class__ = model_class
        layers = decoder_layers(model)
        for index, module in left_out.items():
            layers[index] = module
        return model.eval()


class _LazyLayer:
    """Hooks that give a decoder layer its weights for the time of its forward pass."""

    def __init__(self, module: Any, reader: _Reader, index: int) -> None:
        self._reader = reader
        self._index = index
        module.to_empty(device="cpu")
        # These objects stay the same when PEFT wraps their modules, though their names change.
        self._tensors = _named_tensors(module)
        self._release()
        module.register_forward_pre_hook(lambda *_: self._load())
        module.register_forward_hook(lambda *_: self._release(), always_call=True)

    def keep_vectors(self) -> None:
        """Load the biases and norms permanently, so that only the matrices are loaded on demand."""
        self._load()
        self._tensors = {name: tensor for name, tensor in self._tensors.items() if tensor.ndim > 1}
        self._release()

    def _load(self) -> None:
        loaded = _named_tensors(self._reader.load_layer(self._index))
        for name, tensor in self._tensors.items():
            tensor.data = loaded[name].data

    def _release(self) -> None:
        # Each tensor keeps its shape, but stores only one number.
        for tensor in self._tensors.values():
            tensor.data = tensor.new_zeros(()).expand(tensor.shape)


def _with_fused_experts(tensors: dict[str, Any]) -> dict[str, Any]:
    """Stack Gemma 4's experts, which quantizers save one by one and transformers cannot read so."""
    import torch

    for module in {match[1] for name in tensors if (match := GEMMA4_EXPERT.fullmatch(name))}:
        num_experts = sum(name.startswith(module) and ".down_proj" in name for name in tensors)
        gate, up, down = (
            torch.stack(
                [tensors.pop(f"{module}{n}.{part}_proj.weight") for n in range(num_experts)]
            )
            for part in ("gate", "up", "down")
        )
        tensors[f"{module}gate_up_proj"] = torch.cat([gate, up], dim=1)
        tensors[f"{module}down_proj"] = down
    return tensors


def _named_tensors(module: Any) -> dict[str, Any]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _layer_of(name: str) -> int | None:
    match = LAYER_NAME.match(name)
    return int(match[1]) if match else None


def _class_and_config(fields: dict[str, Any], with_encoder: bool) -> tuple[Any, Any]:
    """Return transformers' class for a config.json, and the config object that the class takes."""
    import transformers

    hf_config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    with_images = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    has_text_class = type(hf_config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not has_text_class or (with_encoder and type(hf_config) in with_images):
        return with_images[type(hf_config)], hf_config
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(hf_config)]
    if not isinstance(hf_config, model_class.config_class):  # The class is only the text model.
        hf_config = hf_config.get_text_config()
    return model_class, hf_config


def _with_adapter(model: Any, folder: Path) -> Any:
    from peft import PeftModel

    vocab_size = Checkpoint(str(folder)).config.vocabulary
    if vocab_size != model.config.get_text_config().vocab_size:
        # The adapter has new tokens, and fills in their rows.
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return PeftModel.from_pretrained(model, str(folder), torch_device="cpu").get_base_model()


@contextmanager
def _naming_the_checkpoint(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        raise TrtgenError(f"transformers cannot load {folder}: {error}") from error


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence transformers while a layer loads.

    transformers would draw a progress bar and list the unused tensors again for each layer.
    """
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    previous = logging.set_tqdm_hook(
        lambda tqdm, arguments, options: tqdm(*arguments, **options | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
        logging.set_verbosity(verbosity)

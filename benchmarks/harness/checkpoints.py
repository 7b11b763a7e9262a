"""From a model's name on the command line to its sizes and its files."""

import json
import math
import shutil
from pathlib import Path

from trtgen import TrtgenError
from trtgen.engine.locations import default_folder
from trtgen.host import default_root
from trtgen.kernels.layers import layers_of
from trtgen.kernels.span import BLOCK_SIZE, blocks_for
from trtgen.models.catalog import describe
from trtgen.models.checkpoint import Checkpoint
from trtgen.models.config import ModelConfig
from trtgen.models.quantized.catalog import split_config
from trtgen.step.layer_cache import cache_for

from harness import Row
from harness.adapters import ADAPTER_CONFIG, num_adapter_weights, write_random_adapter
from harness.draft_heads import head_config, tensor_shapes, write_random_head
from harness.images import with_encoder
from harness.models import DraftHead, Model
from harness.random_weights import quantization_of, write_random_checkpoint
from harness.shapes import LLAMA_LIKE, SHAPES, shape

WORK = default_root() / "benchmarks"
HUB_IDS = {
    "gpt2": "openai-community/gpt2",
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
MODEL_NAMES = (
    f"{', '.join([*HUB_IDS, *SHAPES])}, SHAPE-8-layers, {LLAMA_LIKE}SHAPE, hub ids or folders"
)
BITS_PER_WEIGHT = {
    "int4": 4.125,
    "mxfp4": 4.25,
    "nvfp4": 4.5,
    "fp8": 8,
}  # These include the scales.
ENCODER_BYTES = 3 * 2**29  # This is about a vision encoder with its buffers.
NUM_DRAFTS = {"dflash": 15, "eagle3": 3, "mtp": 3}  # These are usual for the published heads.
KV_CACHES = {"kv-fp8": "fp8", "kv-int8": "int8"}


def find_model(name: str, dtype: str | None, device: str, usual_dtype: str = "float16") -> Model:
    """Describe a model. A shape has no files until `provide` writes them."""
    if config := shape(name):
        folder = WORK / name
        family, sizes = describe(split_config(config)[0])
    else:
        source = HUB_IDS.get(name, name)
        checkpoint = Checkpoint(source)
        folder = Path(source if Path(source).is_dir() else checkpoint.folder)
        family = checkpoint.family
        sizes = checkpoint.config
        config = {}
    if dtype is None:
        dtype = "float32" if device == "cpu" else config.get("dtype", usual_dtype)

    item_bytes = _item_bytes(dtype, device)
    weight_bytes, step_bytes = _weight_bytes(sizes, quantization_of(config), item_bytes)
    token_bytes, sequence_bytes = _cache_bytes(sizes, item_bytes)
    return Model(
        name=Path(name).name,
        source=str(folder.resolve()),
        dtype=dtype,
        device=device,
        max_positions=sizes.max_positions,
        num_parameters=sum(map(math.prod, sizes.weight_shapes().values())),
        weight_bytes=weight_bytes,
        step_bytes=step_bytes,
        token_bytes=token_bytes,
        sequence_bytes=sequence_bytes,
        sliding_window=sizes.sliding_window,
        settings={} if dtype == family.dtype else {"dtype": dtype},
        config=config,
    )


def with_feature(model: Model, feature: str) -> Model:
    """Give a model what follows the plus in a name such as "llama-8b+dflash", if anything does."""
    if not feature:
        return model
    if feature == "images":
        return with_images(model)
    if feature.startswith("lora"):
        return with_adapters(model, feature)
    if feature in KV_CACHES:
        return with_kv_cache(model, feature)
    return with_head(model, feature)


def with_kv_cache(model: Model, name: str) -> Model:
    """Give a model one of the `KV_CACHES` in 8 bits."""
    kv_cache_dtype = KV_CACHES[name]
    _, sizes = describe(split_config(_config_json(model))[0])
    item_bytes = _item_bytes(model.dtype, model.device)
    token_bytes, sequence_bytes = _cache_bytes(sizes, item_bytes, kv_cache_dtype)
    return model._replace(
        name=f"{model.name}+{name}",
        token_bytes=token_bytes,
        sequence_bytes=sequence_bytes,
        settings=model.settings | {"kv_cache_dtype": kv_cache_dtype},
        kv_cache_dtype=kv_cache_dtype,
    )


def with_head(model: Model, head_name: str) -> Model:
    """Give a model a random draft head, which is named like "dflash" or "dflash-adaptive"."""
    method = head_name.removesuffix("-adaptive")
    if method not in NUM_DRAFTS:
        raise TrtgenError(f"{head_name!r} is none of the draft heads {', '.join(NUM_DRAFTS)}.")
    # An MTP layer has about the sizes of an EAGLE-3 head.
    kind = "eagle3" if method == "mtp" else method
    config = head_config(kind, _config_json(model))
    item_bytes = _item_bytes(model.dtype, model.device)
    num_weights = sum(math.prod(sizes) for _, sizes in tensor_shapes(kind, config))
    num_weights += config["vocab_size"] * config["hidden_size"]  # It may copy the LM head.
    kv_width = 2 * config["num_key_value_heads"] * config["head_dim"]
    head = DraftHead(
        method=method,
        folder=None if method == "mtp" else str(WORK / f"{model.name}+{method}"),
        num_drafts=NUM_DRAFTS[method],
        adaptive=head_name != method,
    )
    return model._replace(
        name=f"{model.name}+{head_name}",
        weight_bytes=model.weight_bytes + num_weights * item_bytes,
        token_bytes=model.token_bytes + config["num_hidden_layers"] * kv_width * item_bytes,
        head=head,
    )


def with_adapters(model: Model, name: str) -> Model:
    """Give a model random LoRA adapters. A name such as "lora16" has their number."""
    count = name.removeprefix("lora")
    config = _config_json(model)
    if not (count.isdecimal() and int(count)) or config.get("model_type") != "llama":
        raise TrtgenError("Adapters need a Llama and their number, as in llama-1b+lora16.")
    adapter_bytes = num_adapter_weights(config) * _item_bytes(model.dtype, model.device)
    return model._replace(
        name=f"{model.name}+{name}",
        weight_bytes=model.weight_bytes + int(count) * adapter_bytes,
        step_bytes=model.step_bytes + adapter_bytes,
        adapters=tuple(str(WORK / f"{model.name}+lora" / str(n)) for n in range(int(count))),
    )


def with_images(model: Model) -> Model:
    """Give a shape a random vision encoder. A folder must bring an encoder of its own."""
    config = _config_json(model)
    if not str(config.get("model_type")).startswith("qwen3_5") or "vision_config" not in config:
        raise TrtgenError("Images need a model of the Qwen3.5 family, as in qwen3.5-4b+images.")
    name = f"{model.name}+images"
    if model.config:
        _, sizes = describe(split_config(config)[0])
        source = str((WORK / name).resolve())
        model = model._replace(source=source, config=with_encoder(config, sizes.vocabulary))
    return model._replace(
        name=name,
        weight_bytes=model.weight_bytes + ENCODER_BYTES,
        settings=model.settings | {"images": True},
        takes_images=True,
    )


def provide(model: Model) -> Model:
    """Write the random weights of a shape, a draft head and adapters, unless they are there."""
    if model.config and not _has_config(model.source, model.config):
        write_random_checkpoint(model.config, Path(model.source))
    if (head := model.head) and head.folder:
        target = _config_json(model)
        if not _has_config(head.folder, head_config(head.method, target)):
            write_random_head(head.method, target, Path(head.folder))
    for seed, folder in enumerate(map(Path, model.adapters)):
        if not (folder / ADAPTER_CONFIG).exists():
            write_random_adapter(_config_json(model), folder, seed)
    return model


def discard(model: Model) -> None:
    """Delete the files and engines of a shape and its heads. Those of a real model stay."""
    if not model.config:
        return
    checkpoint = Path(model.source)
    for source in [checkpoint, *WORK.glob(f"{checkpoint.name}+*")]:
        engine = default_folder(str(source.resolve()))
        for folder in [source, *engine.parent.glob(f"{engine.name}*")]:
            shutil.rmtree(folder, ignore_errors=True)


def _config_json(model: Model) -> Row:
    return model.config or json.loads(Path(model.source, "config.json").read_text())


def _has_config(folder: str, config: Row) -> bool:
    path = Path(folder, "config.json")
    return path.exists() and json.loads(path.read_text()) == config


def _item_bytes(dtype: str, device: str) -> int:
    return 4 if device == "cpu" or dtype == "float32" else 2


def _cache_bytes(
    sizes: ModelConfig, item_bytes: int, kv_cache_dtype: str | None = None
) -> tuple[int, int]:
    """Return the bytes of KV cache for each token, and of windows and states for each sequence."""
    caches = [cache_for(layer) for layer in layers_of(sizes, kv_cache_dtype)]
    block_bytes = sum(cache.block_bytes(item_bytes) for cache in caches if not cache.hybrid)
    hybrid_block_bytes = sum(cache.block_bytes(item_bytes) for cache in caches if cache.hybrid)
    num_hybrid_blocks = 2 * blocks_for(sizes.sliding_window or 0) + 2
    return block_bytes // BLOCK_SIZE, hybrid_block_bytes * num_hybrid_blocks


def _weight_bytes(sizes: ModelConfig, quantization: str | None, item_bytes: int) -> tuple[int, int]:
    """Return the bytes of all weights, and of those that a step of one token reads."""
    lm_head = "embedding.weight" if sizes.tied else "head.weight"
    total_bytes = 0.0
    step_bytes = 0.0
    for name, weight_shape in sizes.weight_shapes().items():
        is_expert = ".experts_" in name
        may_be_quantized = is_expert if quantization == "mxfp4" else "layers." in name
        if quantization and may_be_quantized and len(weight_shape) == 2:
            num_bytes = math.prod(weight_shape) * BITS_PER_WEIGHT[quantization] / 8
        else:
            num_bytes = math.prod(weight_shape) * item_bytes
        total_bytes += num_bytes
        if is_expert:
            step_bytes += num_bytes * sizes.experts.chosen / sizes.experts.count
        elif name == lm_head or not name.endswith("embedding.weight"):  # Others are looked up.
            step_bytes += num_bytes
    return round(total_bytes), round(step_bytes)

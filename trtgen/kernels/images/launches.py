"""The launches of the kernels for images. reference.py computes the same in NumPy."""

from trtgen.graph.builder import DType
from trtgen.kernels.compile import POINTERS, Arguments, Launch, Target, TritonKernel, power_of_two
from trtgen.models.config import ModelConfig
from trtgen.models.encoders.config import EncoderConfig

TOKENS_MODULE = f"{__package__}.tokens"
ATTENTION_MODULE = "trtgen.kernels.attention.encoder"


def crop_attention_launch(
    config: EncoderConfig, dtype: DType, num_patches: int, gpu: Target
) -> Launch:
    """Return the launch for up to `num_patches` patches. It reads their number from "count"."""
    is_16_bit = dtype.itemsize == 2
    block_d = max(16, power_of_two(config.head_dim))
    block_m = 64 if is_16_bit else 16  # In FP32 the matmuls do not run on the tensor cores.
    if is_16_bit and num_patches // 128 * config.heads >= 2 * gpu.multiprocessors:
        block_m = 128
    types = dict.fromkeys(("query", "key", "value", "out"), POINTERS[dtype.name])
    types |= {"count": "*i32", "scale": "fp32"}
    constants = {
        "NUM_HEADS": config.heads,
        "HEAD_DIM": config.head_dim,
        "BLOCK_M": block_m,
        "BLOCK_N": 64 if is_16_bit else 16,
        "BLOCK_D": block_d,
    }
    num_warps = 8 if block_m == 128 else 4
    kernel = TritonKernel(ATTENTION_MODULE, "attend_within_crop", types, constants, num_warps, 3)
    arguments: Arguments = {name: name for name in ("query", "key", "value", "count")}
    arguments |= {"out": "attended", "scale": config.attention_scale}
    return Launch(kernel, -(-num_patches // block_m) * config.heads, arguments)


def insert_features_launch(
    config: ModelConfig, dtype: DType, features: str, adds: bool, num_tokens: int
) -> Launch:
    writes_embedded = bool(config.layer_input) and not adds
    types = dict.fromkeys(("features", "normed", "embedded", "norm_weight"), POINTERS[dtype.name])
    types |= {"feature_rows": "*i32", "output": "*fp32", "epsilon": "fp32"}
    constants = {
        "HIDDEN": config.hidden,
        "BLOCK": power_of_two(config.hidden),
        "ADDS": adds,
        "GAIN_OFFSET": int(config.norm_gain == "one_plus_weight"),
        "WRITES_EMBEDDED": writes_embedded,
    }
    arguments: Arguments = {name: name for name in ("feature_rows", "output", "normed")}
    arguments["features"] = features
    arguments["norm_weight"] = "next.attention_norm.weight"
    arguments["epsilon"] = config.norm_epsilon
    if writes_embedded:
        arguments["embedded"] = "embedded"
    kernel = TritonKernel(TOKENS_MODULE, "insert_features", types, constants, 8, 1)
    return Launch(kernel, num_tokens, arguments)


def mrope_launch(rotary_dim: int, num_tokens: int) -> Launch:
    types = {"cos_sin": "*fp32", "mrope_positions": "*i32", "mrope_axes": "*i32"}
    constants = {"ROTARY_DIM": rotary_dim, "BLOCK": power_of_two(rotary_dim)}
    kernel = TritonKernel(TOKENS_MODULE, "fill_mrope_rows", types, constants, 1, 1)
    arguments: Arguments = {name: name for name in ("mrope_positions", "mrope_axes")}
    return Launch(kernel, num_tokens, arguments | {"cos_sin": "rope"})

"""Whole quantized checkpoints with random codes. Their readers have fixtures of their own."""

import re
import zlib

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import edit_json

GROUP, STD = 32, 0.15
SCHEME = {"num_bits": 4, "group_size": GROUP, "strategy": "group"}
SETTINGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "format": "gptq_v2"},
    "fp8": {"quant_method": "fp8", "weight_block_size": [16, GROUP]},
    "w4a16": {"quant_method": "compressed-tensors", "format": "pack-quantized"},
    "mxfp4": {"quant_method": "mxfp4"},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "modelopt-awq": {"quant_method": "modelopt", "quant_algo": "W4A16_AWQ", "group_size": GROUP},
}
SETTINGS["w4a16"]["config_groups"] = {"all": {"weights": SCHEME}}
SETTINGS["act-order"] = SETTINGS["gptq"]
SKIPPED = r"\.gate\.|router|expert_gate|in_proj_[ab]\b"


def quantized(folder, method, modules=r"\.(layers|h)\.", transposed=False, order_of=lambda name: 0):
    """Replace the matrices that match `modules`.

    Those with the same `order_of` share their column order, or their input scales.
    """
    tensors = load_file(path := folder / "model.safetensors")
    for name, tensor in list(tensors.items()):
        is_matrix = tensor.ndim == 2 if name.endswith(".weight") else tensor.ndim == 3
        if is_matrix and re.search(modules, name) and not re.search(SKIPPED, name):
            torch.manual_seed(zlib.crc32(name.encode()))
            parts = _parts(method, (tensor.mT if transposed else tensor).shape, order_of(name))
            del tensors[name]
            for part, values in parts.items():
                fused = name + f"_{part}".removeprefix("_weight")
                tensors[fused if tensor.ndim == 3 else name.removesuffix("weight") + part] = values
    save_file(tensors, path)
    edit_json(folder / "config.json", quantization_config=SETTINGS[method])
    return folder


def _parts(method, shape, order):
    *stack, rows, columns = shape
    groups = columns // GROUP
    scales = (STD / 5 * (0.5 + torch.rand(groups, rows))).half()
    zeros = _words(groups, rows // 8) & 0x11111111 | 0x66666666
    zeros += 0x11111111
    match method:
        case "awq":
            return {"qweight": _words(columns, rows // 8), "qzeros": zeros, "scales": scales}
        case "gptq" | "act-order":
            places = np.random.default_rng(order).permutation(columns)
            places = torch.arange(columns) if method == "gptq" else torch.from_numpy(places)
            parts = {"qweight": _words(columns // 8, rows), "qzeros": zeros, "scales": scales}
            return parts | {"g_idx": places.int() // GROUP}
        case "w4a16":
            parts = {
                "weight_packed": _words(rows, columns // 8),
                "weight_shape": torch.tensor(shape),
            }
            return parts | {"weight_scale": scales.T.bfloat16().contiguous()}
        case "fp8":
            scales = STD / 50 * (0.5 + torch.rand(*stack, rows // 16, groups))
            codes = (50 * torch.randn(shape)).to(torch.float8_e4m3fn)
            return {"weight": codes, "weight_scale_inv": scales}
        case "nvfp4":
            return {
                "weight": torch.randint(256, (rows, columns // 2), dtype=torch.uint8),
                "weight_scale": (448 * torch.rand(rows, columns // 16)).to(torch.float8_e4m3fn),
                "weight_scale_2": STD / 750 * (0.5 + torch.rand(())),
            }
        case "modelopt-awq":
            input_scales = np.random.default_rng(order).uniform(0.5, 1.5, columns)
            return {
                "weight": torch.randint(256, (rows // 2, columns), dtype=torch.uint8),
                "weight_scale": scales.T.float().contiguous(),
                "pre_quant_scale": torch.from_numpy(input_scales).half(),
            }
        case "mxfp4":
            blocks = torch.randint(256, (*stack, rows, groups, GROUP // 2), dtype=torch.uint8)
            exponents = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
            return {"blocks": blocks, "scales": exponents}


def _words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)

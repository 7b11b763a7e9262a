"""Writes the files beside it with their makers' libraries. README.md says how to run it."""

import importlib.util
import json
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

ROWS, COLUMNS = 32, 64


def layer(dtype=torch.float16):
    """Rows and columns differ in size, so that a scale in a wrong place shows."""
    torch.manual_seed(0)
    linear = torch.nn.Linear(COLUMNS, ROWS, bias=False).requires_grad_(False)
    linear.weight.normal_(0, 0.1).mul_(0.5 + torch.rand(ROWS, 1)).mul_(0.5 + torch.rand(COLUMNS))
    return linear.to(dtype)


def write(name, tensors, settings, expected):
    tensors = {n: t.contiguous() for n, t in (tensors | {"expected": expected.float()}).items()}
    path = Path(__file__).with_name(f"{name}.safetensors")
    save_file(tensors, path, {"quantization_config": json.dumps(settings)})


def without_setup(*packages):
    """Their __init__ imports every model and kernel, with dependencies that packing lacks."""
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def awq():
    without_setup("awq", "awq.models")
    sys.modules["datasets"] = SimpleNamespace(load_dataset=None)  # for calibration only
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    linear, options = layer(), SimpleNamespace(group_size=16, zero_point=True, w_bit=4)
    linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(options, linear.weight)
    q = WQLinear_GEMM.from_linear(linear, 4, 16, scales=scales.T, zeros=zeros.T)
    expected = dequantize_gemm(q.qweight, q.qzeros, q.scales.float(), 4, 16).T
    write("awq", q.state_dict(), AwqConfig(q_group_size=16).to_transformers_dict(), expected)


def run_gptq(bits, group_size, sym, desc_act, positive_rows=0):
    without_setup("auto_gptq", "auto_gptq.nn_modules")
    from auto_gptq.quantization import GPTQ

    torch.cuda.synchronize = lambda: None  # it is called even without a GPU
    linear = layer(torch.float32)
    linear.weight[:positive_rows].abs_()  # their zero points are 0
    gptq = GPTQ(linear)
    gptq.quantizer.configure(bits, perchannel=True, sym=sym)
    gptq.add_batch(torch.randn(256, COLUMNS) * torch.rand(COLUMNS), None)
    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    found = gptq.fasterquant(blocksize=COLUMNS, group_size=group_size, actorder=desc_act)
    return linear, found, {"quant_method": "gptq", **settings}


def auto_gptq():
    cases = {"4-order": (4, 16, True, True), "4-zeros": (4, 24, False, False)}
    for name, case in (cases | {"8-channel": (8, -1, False, False)}).items():
        linear, found, settings = run_gptq(*case)
        kind = import_module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
        q = kind(*case[:2], COLUMNS, ROWS, False)
        q.pack(linear, *found)
        tensors = q.state_dict()
        write(f"gptq-{name}", tensors, settings, q.float()(torch.eye(COLUMNS)).T)


def gptqmodel():
    without_setup("gptqmodel", "gptqmodel.models")
    sys.modules["gptqmodel"].DEBUG_ON = False
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for bits, version in (4, "gptq"), (4, "gptq_v2"), (8, "gptq"):
        linear, found, settings = run_gptq(bits, 16, False, True, positive_rows=2)
        del settings["quant_method"]
        config = QuantizeConfig(**settings, format=version)
        q = TorchLinear(**settings, in_features=COLUMNS, out_features=ROWS, register_buffers=True)
        q.pack_original(linear, *found)
        scales, q.scales = q.scales, q.scales.float()
        expected, q.scales = q.dequantize_weight().T, scales
        if version == "gptq":
            convert_gptq_v2_to_v1_format_module(q, config)
        settings = {name: value for name, value in config.to_dict().items() if name != "meta"}
        write(f"gptqmodel-{bits}-{version}", q.state_dict(), settings, expected)


def fp8():
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    cases = {"tensor": (None, "float"), "block": ((8, 32), "float"), "ue8m0": ((16, 16), "ue8m0")}
    for name, (block, scales) in cases.items():
        config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scales)
        owner = SimpleNamespace(quantization_config=config)
        tensors = Fp8Quantize(owner).convert({"weight": layer().weight})
        expected = Fp8Dequantize(owner)._dequantize_one(*tensors.values(), torch.float32)
        write(f"fp8-{name}", tensors, config.to_dict(), expected)


def compress(name, preset, **changes):
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    model = torch.nn.Sequential(linear := layer(torch.bfloat16))
    scheme = q.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = q.QuantizationArgs(**scheme.weights.model_dump() | changes)
    q.apply_quantization_config(model, q.QuantizationConfig(config_groups={"group_0": scheme}))
    weight = linear.weight.data
    if args.actorder == "group":
        linear.weight_g_idx.data = torch.randperm(COLUMNS).int() // args.group_size
        weight = weight[:, linear.weight_g_idx.argsort()]
    rows = 1 if args.strategy != "tensor" else ROWS
    height, width = args.block_structure or (rows, args.group_size or COLUMNS)
    pool = torch.nn.MaxPool2d((height, width), ceil_mode=True)
    found = calculate_qparams(-pool(-weight[None])[0], pool(weight[None])[0], args)
    for target, values in zip((linear.weight_scale, linear.weight_zero_point), found, strict=True):
        target.data = values.reshape(target.shape).to(target.dtype)
    if hasattr(linear, "input_scale"):
        linear.input_scale.data.fill_(1)
    linear.quantization_status = q.QuantizationStatus.FROZEN

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {name: tensor.clone() for name, tensor in linear.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "config.json")).write_text("{}")
        compressor.update_config(folder)
        settings = json.loads(config.read_text())["quantization_config"]
    if linear.weight_scale.is_floating_point():
        linear.weight_scale.data = linear.weight_scale.data.float()
    compressor.decompress_model(model)
    write(f"compressed-{name}", tensors, settings, linear.weight.data)


def compressed_tensors():
    compress("w4a16", "W4A16", group_size=16)
    compress("w4a16-zeros", "W4A16_ASYM", group_size=32)
    compress("w8a16", "W8A16", strategy="channel", group_size=None, symmetric=False)
    compress("w8a8", "W8A8")
    compress("w8a8-zeros", "W8A8", symmetric=False)
    compress("fp8-tensor", "FP8")
    compress("fp8-channel", "FP8_DYNAMIC")
    compress("fp8-block", "FP8_BLOCK", block_structure=[12, 24])
    compress("mxfp4", "MXFP4A16")


def compressed_tensors_order():
    compress("w4a16-order", "W4A16", group_size=16, actorder="group")


if __name__ == "__main__":
    for maker in sys.argv[1:]:
        globals()[maker]()

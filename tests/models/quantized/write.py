"""Writes the files beside it with their makers' libraries. README.md says how to run it."""

import copy
import importlib.util
import json
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

ROWS, COLUMNS = 32, 64
DOWN = "model.layers.0.mlp.down_proj"
EXPERTS = "model.layers.0.mlp.experts"


def layer(dtype=torch.float16):
    """Rows and columns differ in size, so that a scale in a wrong place shows."""
    torch.manual_seed(0)
    linear = torch.nn.Linear(COLUMNS, ROWS, bias=False).requires_grad_(False)
    linear.weight.normal_(0, 0.1).mul_(0.5 + torch.rand(ROWS, 1)).mul_(0.5 + torch.rand(COLUMNS))
    return linear.to(dtype)


def write(name, tensors, settings, expected):
    tensors = {n: t.contiguous() for n, t in (tensors | {"expected": expected.float()}).items()}
    path = Path(__file__).parent / f"{name}.safetensors"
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
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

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
    global_scale = {}
    if args.strategy == "tensor_group":
        linear.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        global_scale = {"global_scale": linear.weight_global_scale.data}
    found = calculate_qparams(-pool(-weight[None])[0], pool(weight[None])[0], args, **global_scale)
    for target, values in zip((linear.weight_scale, linear.weight_zero_point), found, strict=True):
        target.data = values.reshape(target.shape).to(target.dtype)
    for input_scale in "input_scale", "input_global_scale":
        if hasattr(linear, input_scale):
            getattr(linear, input_scale).data.fill_(1)
    linear.quantization_status = q.QuantizationStatus.FROZEN

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {name: tensor.clone() for name, tensor in linear.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "config.json")).write_text("{}")
        compressor.update_config(folder)
        settings = json.loads(config.read_text())["quantization_config"]
    if global_scale:  # Its decompressor would round the result to BF16.
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

        values = unpack_fp4_from_uint8(tensors["weight_packed"], ROWS, COLUMNS, torch.float32)
        expected = q.dequantize(values, tensors["weight_scale"].float(), args=args, **global_scale)
        return write(f"compressed-{name}", tensors, settings, expected)
    if linear.weight_scale.is_floating_point():
        linear.weight_scale.data = linear.weight_scale.data.float()
    compressor.decompress_model(model)
    return write(f"compressed-{name}", tensors, settings, linear.weight.data)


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
    compress("nvfp4", "NVFP4")


def compressed_tensors_order():
    compress("w4a16-order", "W4A16", group_size=16, actorder="group")


def llama_around(linear):
    """A model with this layer as its down projection, for libraries that export whole models."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": ROWS, "intermediate_size": COLUMNS, "num_attention_heads": 2}
    config = LlamaConfig(**sizes, vocab_size=64, num_hidden_layers=1)
    config.architectures = ["LlamaForCausalLM"]
    model = LlamaForCausalLM(config).eval()
    model.set_submodule(DOWN, linear)
    return model


def read_export(folder, module=DOWN):
    """Return the tensors of one module of an exported model, and the quantization_config."""
    (path,) = Path(folder).glob("*.safetensors")
    tensors = {
        name.removeprefix(f"{module}."): tensor
        for name, tensor in load_file(path).items()
        if name.startswith(f"{module}.")
    }
    return tensors, json.loads(Path(folder, "config.json").read_text())["quantization_config"]


def export_with_modelopt(model, preset, module=DOWN, block_sizes=None):
    """Quantize one module. Also return its weight as ModelOpt simulates it, if a CPU can."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config = copy.deepcopy(getattr(mtq, preset))
    for rule in config["quant_cfg"]:
        if block_sizes and rule["quantizer_name"] == "*weight_quantizer":
            first = rule["cfg"][0] if isinstance(rule["cfg"], list) else rule["cfg"]
            first["block_sizes"] |= block_sizes
    for other in "self_attn", "gate_proj", ".up_proj":
        config["quant_cfg"].append({"quantizer_name": f"*{other}*", "enable": False})
    mtq.quantize(model, config, lambda model: model(torch.arange(64)[None]))
    simulated = None
    if "NVFP4" not in preset:
        linear = copy.deepcopy(model.get_submodule(module))
        linear.input_quantizer.disable()  # It still applies its pre_quant_scale.
        simulated = linear(torch.eye(COLUMNS)).detach().T
    with tempfile.TemporaryDirectory() as folder:
        export_hf_checkpoint(model, export_dir=folder)
        tensors, settings = read_export(folder, module)
        sidecar = Path(folder, "hf_quant_config.json").read_text()
    return tensors, settings | {"hf_quant_config": json.loads(sidecar)}, simulated


def dequantize_with_modelopt(codes, scales, tensor_scale):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    shape = *codes.shape[:-1], 2 * codes.shape[-1]
    tensor = NVFP4QTensor(torch.Size(shape), torch.float32, codes.contiguous())
    return tensor.dequantize(scale=scales, double_scale=tensor_scale, block_sizes={-1: 16})


def modelopt():
    cases = {
        "fp8": ("FP8_DEFAULT_CFG", None),
        "fp8-channel": ("FP8_PER_CHANNEL_PER_TOKEN_CFG", None),
        "fp8-block": ("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", {-1: 16, -2: 16}),
        "awq": ("INT4_AWQ_CFG", {-1: 32}),
        "nvfp4": ("NVFP4_DEFAULT_CFG", None),
    }
    for name, (preset, block_sizes) in cases.items():
        model = llama_around(layer(torch.float32))
        tensors, settings, expected = export_with_modelopt(model, preset, DOWN, block_sizes)
        if expected is None:
            parts = (tensors[f"weight{part}"] for part in ("", "_scale", "_scale_2"))
            expected = dequantize_with_modelopt(*parts)
        write(f"modelopt-{name}", tensors, settings, expected)


def modelopt_experts():
    """gpt-oss holds its experts as [experts, in, out]."""
    from transformers import GptOssConfig, GptOssForCausalLM

    torch.manual_seed(0)
    config = GptOssConfig(
        hidden_size=ROWS,
        intermediate_size=COLUMNS,
        num_local_experts=2,
        num_experts_per_tok=2,
        num_hidden_layers=1,
        vocab_size=64,
        architectures=["GptOssForCausalLM"],
    )
    model = GptOssForCausalLM(config).eval()
    tensors, settings, _ = export_with_modelopt(model, "NVFP4_DEFAULT_CFG", EXPERTS)
    tensors = {name: t for name, t in tensors.items() if "down" in name and "bias" not in name}
    expected = dequantize_with_modelopt(
        tensors["down_proj"].mT,
        tensors["down_proj_weight_scale"].mT,
        tensors["down_proj_weight_scale_2"],
    )
    write("experts/modelopt-nvfp4", tensors, settings, expected.flatten(0, 1))


def auto_round():
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")  # It only has to have one.
    others = {"bits": 4, "group_size": 16}
    cases = {
        "gptq": ("auto_round", {"sym": True}),
        "gptq-mixed": (
            "auto_round",
            {"sym": True, "layer_config": {DOWN: {"bits": 8, "group_size": 32}}},
        ),
        "gptq_v2": ("auto_round:gptqmodel", {"sym": False}),
        "awq": ("auto_round:auto_awq", {"sym": False}),
    }
    for name, (packing, options) in cases.items():
        model = llama_around(layer(torch.float32))
        tuner = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, **others, **options)
        with tempfile.TemporaryDirectory() as folder:
            tuner.quantize_and_save(folder, format=packing)
            folder = next(Path(folder).rglob("config.json")).parent
            tensors, settings = read_export(folder)
            if name == "awq":
                parts = tensors["qweight"], tensors["qzeros"], tensors["scales"].float()
                expected = dequantize_gemm(*parts, 4, 16).T
            else:
                loaded = AutoModelForCausalLM.from_pretrained(folder).get_submodule(DOWN)
                expected = loaded.float()(torch.eye(COLUMNS)).T
        write(f"auto-round-{name}", tensors, settings, expected)


if __name__ == "__main__":
    for maker in sys.argv[1:]:
        globals()[maker]()

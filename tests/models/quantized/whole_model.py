"""Quantizes SmolLM2 with a maker's library, and compares its perplexity there and in trtgen.

README.md says how to run it.
"""

import copy
import sys
import tempfile
from importlib.resources import files

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from trtgen import Generator, build
from trtgen.diagnostics.verify import TEXT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_TOKENS = 512


def modelopt_awq(model, calibration, folder):
    """Export the model, and return it as ModelOpt simulates its quantization."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.unified_export_hf import requantize_resmooth_fused_llm_layers

    config = copy.deepcopy(mtq.INT4_AWQ_CFG)
    for rule in config["quant_cfg"]:
        if rule["quantizer_name"] == "*weight_quantizer":
            rule["cfg"]["block_sizes"][-1] = 64  # 128 does not divide the model's width.
    config["algorithm"]["alpha_step"] = 0.5
    mtq.quantize(model, config, lambda model: model(calibration))
    # The export gives the layers that share an input the same scales, which changes their codes.
    requantize_resmooth_fused_llm_layers(model)
    export_hf_checkpoint(copy.deepcopy(model), export_dir=folder)
    return model


def compressed_nvfp4(model, calibration, folder):
    """Save the model, and return it as transformers loads it with compressed-tensors."""
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = q.preset_name_to_scheme("NVFP4A16", ["Linear"])
    config = q.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    q.apply_quantization_config(model, config)
    for linear in model.modules():
        if hasattr(linear, "weight_global_scale"):
            groups = linear.weight.unflatten(1, (-1, 16))
            global_scale = generate_gparam(groups.min(), groups.max())
            scales, _ = calculate_qparams(*groups.aminmax(dim=2), scheme.weights, global_scale)
            linear.weight_global_scale.data = global_scale
            linear.weight_scale.data = scales
            linear.quantization_status = q.QuantizationStatus.FROZEN
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    loaded(calibration)  # The first pass decompresses the weights, to BF16.
    return torch.nn.Module.float(loaded)  # transformers refuses this for a quantized model.


def perplexity(logits, tokens):
    return torch.nn.functional.cross_entropy(logits[:-1], tokens[1:]).exp().item()


@torch.no_grad()
def compare(quantize):
    text = files("trtgen.diagnostics").joinpath(TEXT).read_text("utf-8")
    all_tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    tokens = all_tokens[0, :NUM_TOKENS]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    print(f"unquantized: {perplexity(model(tokens[None]).logits[0], tokens):.3f}")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as engine:
        theirs = quantize(model, all_tokens[:, -128:], folder)
        print(f"its maker's library: {perplexity(theirs(tokens[None]).logits[0], tokens):.3f}")
        build(folder, engine, dtype="float32", max_context=NUM_TOKENS, max_batch=1)
        with Generator(engine, "cpu") as generator:
            logits = torch.from_numpy(generator.logits(tokens.tolist()))
        print(f"trtgen: {perplexity(logits, tokens):.3f}")


if __name__ == "__main__":
    compare({"modelopt_awq": modelopt_awq, "compressed_nvfp4": compressed_nvfp4}[sys.argv[1]])

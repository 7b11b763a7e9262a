"""The registry of model families, and finding the family for a checkpoint's config.json."""

from importlib import import_module
from typing import Any

from trtgen.child import with_transformers
from trtgen.errors import TrtgenError
from trtgen.models.config import ModelConfig
from trtgen.models.family import Family, unsupported

# The files in families/. Each is named after its `model_type`.
MODULES = (
    *("codegen", "gemma2", "gemma3", "gemma4", "gpt2", "gpt_bigcode", "gpt_neox", "gpt_oss"),
    *("gptj", "granite", "llama", "ministral3", "mistral", "mistral3", "mixtral", "olmo2", "olmo3"),
    *("opt", "phi", "phi3", "qwen2", "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_moe", "smollm3"),
    *("gemma4_unified", "idefics3", "ministral", "qwen3_vl", "qwen3_vl_moe", "starcoder2"),
)
FAMILIES: dict[str, Family] = {
    name: import_module(f"{__package__}.families.{name}").FAMILY for name in MODULES
}
FAMILIES |= {
    f"{name}_text": FAMILIES[name]
    for name in ("gemma3", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe")
}


def describe(hf_config: dict[str, Any]) -> tuple[Family, ModelConfig]:
    """Return the family and the architecture of a model, or refuse it with the reason."""
    model_type = hf_config.get("model_type")
    architectures = hf_config.get("architectures") or []
    name = f"{', '.join(architectures) or 'this model'} (model_type {model_type!r})"
    if hf_config.get("is_encoder_decoder"):
        raise TrtgenError(f"trtgen runs decoder-only models, and {name} is an encoder-decoder.")
    family = FAMILIES.get(str(model_type))
    if family is None:
        raise TrtgenError(
            f"trtgen cannot run {name}. The model types that it runs are "
            f"{', '.join(sorted(FAMILIES))}. "
            "To add one, see docs/contributing/adding-a-family.md."
        )
    if not set(architectures) <= set(family.architectures):
        known = ", ".join(family.architectures)
        raise TrtgenError(f"trtgen cannot run {name}. Of that model type it runs {known}.")
    if quantization := hf_config.get("quantization_config") or hf_config.get("quantization"):
        raise TrtgenError(
            f"The checkpoint is quantized ({quantization!r:.200}). Use its unquantized original."
        )
    if hf_config.get("is_causal") is False:
        raise unsupported("is_causal", False)
    # Phi-3's checkpoints still name the code that has since moved into transformers.
    code = (hf_config.get("auto_map") or {}).get("AutoModelForCausalLM")
    if code and not str(code).endswith("modeling_phi3.Phi3ForCausalLM"):
        raise TrtgenError(
            "The checkpoint's config.json names its own model code in auto_map, which trtgen never "
            "runs. If that code computes what transformers' class does, remove auto_map."
        )
    return family, with_transformers(_model_config, hf_config)


def _model_config(hf_config: dict[str, Any]) -> ModelConfig:
    """Let transformers fill in the config's defaults, and then let the family describe it."""
    from transformers import CONFIG_MAPPING

    try:
        parsed = CONFIG_MAPPING[hf_config["model_type"]].from_dict(dict(hf_config))
    except Exception as error:  # Its validators share no narrower class.
        raise TrtgenError(f"The checkpoint's config.json is not valid: {error}") from error
    family = FAMILIES[hf_config["model_type"]]
    per_layer_fields = parsed.get_text_config().per_layer_attributes or ()
    if unknown := set(per_layer_fields) - set(family.layer_fields):
        raise unsupported("per_layer_config", sorted(unknown))
    return family.describe(parsed)

"""The multi-token prediction (MTP) layer that checkpoints of the Qwen3.5 family hold as `mtp.*`.

It is one of the model's own full-attention layers, and runs once for each draft as EAGLE-3 does.
"""

from collections.abc import Container
from dataclasses import replace

from trtgen.errors import TrtgenError
from trtgen.models.catalog import FAMILIES
from trtgen.models.config import ModelConfig
from trtgen.models.draft_heads.layers import Description, HfJson, head_config, with_modules
from trtgen.models.family import unsupported

PREFIX = "mtp."
MODULES = {
    "fc": ["fc"],
    "hidden_norm": ["pre_fc_norm_hidden"],
    "embedding_norm": ["pre_fc_norm_embedding"],
}


def describe(hf_config: HfJson, stored: Container[str], target: ModelConfig) -> Description:
    model_type = str(hf_config.get("model_type"))
    if not model_type.startswith("qwen3_5"):
        raise TrtgenError(
            f'speculate="mtp" is for models of the Qwen3.5 family, and this is {model_type}.'
        )
    if "fc.weight" not in stored:
        raise TrtgenError(
            f'speculate="mtp" needs the tensors {PREFIX}*, which this checkpoint lacks. '
            "Fine-tuning and quantizing often drop them."
        )
    num_layers = hf_config.get("text_config", hf_config).get("mtp_num_hidden_layers", 1)
    if num_layers != 1:
        raise unsupported("mtp_num_hidden_layers", num_layers)

    attention_layer = min(target.each_layer, key=lambda layer: layer.recurrent)
    layers = replace(
        attention_layer,
        layers=1,
        attention_scales=target.attention_scales[:1],
        recurrent=False,
        delta=None,
    )
    config = head_config(
        layers,
        target,
        method="mtp",
        target_layers=[target.layers - 1],
        reads_final_norm=True,
        feeds_normed=True,
    )
    return Description(config, with_modules(FAMILIES[model_type], MODULES))

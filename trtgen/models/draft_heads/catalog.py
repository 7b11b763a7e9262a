"""Which method of speculation a checkpoint is for."""

from trtgen.errors import TrtgenError
from trtgen.models import source
from trtgen.models.draft_heads.config import Method
from trtgen.models.draft_heads.layers import HfJson
from trtgen.models.tensors import stored_tensors

SPECULATORS_METHODS: dict[str, Method] = {
    "dflash": "dflash",
    "dflash2": "dflash",
    "eagle3": "eagle3",
}
# The methods that we lack, by a part of the name of their architecture or model type.
OTHER_METHODS = {
    "medusa": "Medusa",
    "mlp_speculator": "MLP speculator",
    "mlpspeculator": "MLP speculator",
    "dspark": "DSpark",
    "dspine": "DSpine",
    "peagle": "P-EAGLE",
}


def method_of(model: str) -> Method | None:
    """Return the method of the draft head at `model`, or None if that is an ordinary checkpoint."""
    folder = source.locate(model, source.CONFIGS)
    if not (folder / source.CONFIG).exists():
        return None
    hf_config = source.read_json(folder / source.CONFIG)
    if method := _method_in_config(hf_config):
        return method
    if hf_config.get("num_hidden_layers") != 1:
        return None
    # The first EAGLE heads have the config of a Llama, and differ from one only in their tensors.
    names = stored_tensors(source.locate_checkpoint(model)).keys()
    if "midlayer.hidden_norm.weight" in names:
        return "eagle3"
    if names & {"fc.weight", "model.fc.weight"}:
        raise _other_method("EAGLE-1 or EAGLE-2")
    return None


def _method_in_config(hf_config: HfJson) -> Method | None:
    if kind := hf_config.get("speculators_model_type"):
        if str(kind) not in SPECULATORS_METHODS:
            raise _other_method(f"{kind!r:.80}")
        return SPECULATORS_METHODS[kind]
    names = f"{hf_config.get('architectures')} {hf_config.get('model_type')}".lower()
    if "medusa_num_heads" in hf_config:
        raise _other_method("Medusa")
    for part, method in OTHER_METHODS.items():
        if part in names:
            raise _other_method(method)
    if "dflash" in names or "dflash_config" in hf_config:
        return "dflash"
    if "eagle3" in names or "draft_vocab_size" in hf_config:
        return "eagle3"
    if "eagle" in names:
        raise _other_method("EAGLE-1 or EAGLE-2")
    return None


def _other_method(name: str) -> TrtgenError:
    return TrtgenError(
        f"The checkpoint is a draft head for {name}, a method that trtgen lacks. It runs DFlash, "
        "DFlash 2 and EAGLE-3 heads, and the MTP layer of the Qwen3.5 family."
    )

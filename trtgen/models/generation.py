"""A checkpoint's defaults for generating, from its generation_config.json."""

import math
import sys
from typing import Any

from trtgen.errors import ArgumentError
from trtgen.reporting import log
from trtgen.sampling_params import OPTIONS, checked
from trtgen.transformers_arguments import UNSUPPORTED, advice

SAMPLING_FIELDS = "temperature", "top_k", "top_p", "min_p"
# Each field that is a number, with the request option whose type and range it has.
NUMBER_FIELDS = {
    "max_new_tokens": "max_new_tokens",
    "min_new_tokens": "min_new_tokens",
    "repetition_penalty": "repetition_penalty",
    "min_length": "min_new_tokens",
    **{name: name for name in SAMPLING_FIELDS},
}
STOCK_MAX_LENGTH = 20  # Older versions of transformers wrote it into every file.


def read_generation(configs: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the fields that trtgen applies, cleaned, under transformers' names.

    `configs` are those of config.json and generation_config.json that exist. Older checkpoints
    keep the fields in the first. Any other field that would change a result is named in a notice.
    """
    flat = []
    for config in configs or [{}]:
        text_config = config.get("text_config") or {}
        flat.append(_present(text_config) | _present(config))
    stored = flat[-1]
    tokens = flat[0] | flat[-1]  # Token ids also come from config.json if both files exist.
    eos_tokens = _tokens(tokens.get("eos_token_id"))
    bias = _take_single_token_bias(stored, eos_tokens)
    suppressed = [token for token, value in bias.items() if value == -math.inf]
    stops = _listed(stored.get("stop_strings"))
    lists = {
        "eos_token_id": eos_tokens,
        "stop_strings": [stop for stop in stops if stop and isinstance(stop, str)],
        "suppress_tokens": _tokens(stored.get("suppress_tokens")) + suppressed,
        "begin_suppress_tokens": _tokens(stored.get("begin_suppress_tokens")),
        "sequence_bias": [
            [[token], value] for token, value in bias.items() if math.isfinite(value)
        ],
    }
    fields: dict[str, Any] = {name: value for name, value in lists.items() if value}
    if bos_tokens := _tokens(tokens.get("bos_token_id")):
        fields["bos_token_id"] = bos_tokens[0]
    if stored.get("do_sample"):
        fields["do_sample"] = True
    fields |= _present({name: _number(name, stored) for name in NUMBER_FIELDS if name in stored})

    if "max_new_tokens" in fields or stored.get("max_length") == STOCK_MAX_LENGTH:
        stored.pop("max_length", None)
    for name, value in stored.items():
        if name in UNSUPPORTED and (instead := advice(name, value)):
            _notice(name, value, instead)
    return fields


def _take_single_token_bias(stored: dict[str, Any], eos_tokens: list[int]) -> dict[int, float]:
    """Move the one-token entries of `sequence_bias` and `bad_words_ids` into a logit bias."""
    bias = {}
    longer: dict[str, list[Any]] = {"sequence_bias": [], "bad_words_ids": []}
    for entry in _listed(stored.get("sequence_bias")):
        match entry:
            case [[int(token)], int(value) | float(value)] if token >= 0 and value < math.inf:
                bias[token] = value
            case _:
                longer["sequence_bias"].append(entry)
    for entry in _listed(stored.get("bad_words_ids")):
        match entry:
            case [int(token)] if token in eos_tokens:  # transformers never bans EOS this way
                pass
            case [int(token)] if token >= 0:
                bias[token] = -math.inf
            case _:
                longer["bad_words_ids"].append(entry)
    stored |= longer
    return bias


def _number(name: str, stored: dict[str, Any]) -> Any:
    """Return the field's value, or None if it cannot be used."""
    option = NUMBER_FIELDS[name]
    value = stored[name]
    if OPTIONS[option].type is int and isinstance(value, float) and math.isfinite(value):
        value = math.ceil(value)
    try:
        return checked(option, value, sys.maxsize)
    except ArgumentError as error:
        is_unused = name in SAMPLING_FIELDS and not stored.get("do_sample")
        means_off = name == "top_k" and value == -1  # vLLM turns the filter off this way.
        if not is_unused and not means_off:
            _notice(name, value, str(error))
        return None


def _tokens(value: Any) -> list[int]:
    numbers = (token for token in _listed(value) if isinstance(token, int | float))
    return [int(token) for token in numbers if 0 <= token < math.inf]


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _notice(name: str, value: object, instead: str) -> None:
    log.warning(f"trtgen does not apply this checkpoint's {name}={value!r:.80}. {instead}")

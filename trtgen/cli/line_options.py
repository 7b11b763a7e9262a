"""The options on a line of a prompt file, under our names or OpenAI's."""

from collections.abc import Mapping
from typing import Any

from trtgen.errors import ArgumentError, whole_number
from trtgen.inputs.processor import MAX_N, Options
from trtgen.option_names import schema_in

OPENAI_NAMES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "top_logprobs": "logprobs",
    "response_format": "json_schema",
}


def line_options(line: Mapping[str, Any]) -> dict[str, Any]:
    """All other fields are the user's own."""
    fields = {name: value for name, value in line.items() if value is not None}
    if "top_logprobs" in fields and fields.get("logprobs") is True:
        del fields["logprobs"]
    if "response_format" in fields:
        fields["response_format"] = schema_in("response_format", fields["response_format"])
    options = {name: value for name, value in fields.items() if name in Options.__annotations__}
    for theirs, ours in OPENAI_NAMES.items():
        if (value := fields.get(theirs)) is not None and options.setdefault(ours, value) != value:
            raise ArgumentError(f"{theirs} stands for {ours}, which has another value already.")
    if "n" in fields:
        options["n"] = whole_number("n", fields["n"], 1, MAX_N)
    if isinstance(biases := options.get("logit_bias"), dict):  # the keys of JSON are strings
        options["logit_bias"] = {
            int(key) if key.isdecimal() and len(key) < 10 else key: bias
            for key, bias in biases.items()
        }
    return options

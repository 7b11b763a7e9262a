"""The names that OpenAI's API and vLLM have for trtgen's options.

The server translates request bodies with this module, and the commands the lines of prompt files.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from trtgen.errors import FieldError

# These fields hold the same value as the option does.
RENAMED = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "max_output_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "top_logprobs": "logprobs",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_grammar": "grammar",
    "guided_choice": "choices",
    "thinking_token_budget": "max_reasoning_tokens",
}
# The keys of vLLM's `structured_outputs` object.
STRUCTURED_OUTPUTS = {
    "json": "json_schema",
    "regex": "regex",
    "grammar": "grammar",
    "choice": "choices",
}
FOREIGN_NAMES = frozenset([*RENAMED, "response_format", "structured_outputs", "enable_thinking"])


def translate_options(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields under trtgen's names, without those whose value is None.

    A field that needs no translation is passed on, and no value is checked for its type or range.
    Two fields that give one option different values are a `FieldError`.
    """
    given = {name: value for name, value in fields.items() if value is not None}
    _drop_superseded(given)
    enable_thinking = given.pop("enable_thinking", None)

    options = {name: value for name, value in given.items() if name not in FOREIGN_NAMES}
    sources = {name: name for name in options}
    for field, option, value in _foreign_options(given):
        if options.setdefault(option, value) != value:
            raise FieldError(
                field,
                f"{field} stands for {option}, which has another value already. "
                f"Send only one of {field} and {sources[option]}.",
            )
        sources.setdefault(option, field)

    if options.get("top_k") == -1:  # This is how vLLM turns the filter off.
        options["top_k"] = 0
    if isinstance(options.get("logit_bias"), Mapping):
        biases = options["logit_bias"].items()
        options["logit_bias"] = {_token_id(key): bias for key, bias in biases}
    if enable_thinking is not None:
        variables = options.get("chat_template_kwargs", {})
        options["chat_template_kwargs"] = _with_enable_thinking(variables, enable_thinking)
    return options


def schema_in(field: str, response_format: Any) -> dict[str, Any] | None:
    """Return the JSON schema that OpenAI's response format asks for, or None for plain text.

    Chat completions nest the schema under `json_schema`, and the Responses API does not.
    """
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object" | "json_schema" as kind}:
            match response_format.get("json_schema") or response_format:
                case {"schema": dict(schema)}:
                    return schema
                case dict(body) if kind == "json_object" and body.get("schema") is None:
                    return {"type": "object"}
            raise FieldError(field, f"{field} of the type {kind} needs a schema that is an object.")
    raise FieldError(
        field,
        f"{field} must have the type text, json_object or json_schema, "
        f"and not be {response_format!r:.80}.",
    )


def _drop_superseded(given: dict[str, Any]) -> None:
    """Remove each field that another one overrules in OpenAI's chat API."""
    if "max_completion_tokens" in given:
        given.pop("max_tokens", None)
    if "top_logprobs" not in given:
        return
    if given.get("logprobs") is True:
        del given["logprobs"]
    elif given["top_logprobs"] == 0:
        del given["top_logprobs"]
    elif given.get("logprobs") is False:
        raise FieldError("top_logprobs", "top_logprobs needs logprobs to be true.")


def _foreign_options(given: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Yield each foreign field's name, the option that it stands for, and that option's value."""
    for field, option in RENAMED.items():
        if field in given:
            yield field, option, given[field]
    if "response_format" in given:
        schema = schema_in("response_format", given["response_format"])
        if schema is not None:
            yield "response_format", "json_schema", schema
    if "structured_outputs" in given:
        for option, value in _structured_outputs(given["structured_outputs"]):
            yield "structured_outputs", option, value


def _structured_outputs(constraints: Any) -> Iterator[tuple[str, Any]]:
    expected = "structured_outputs takes an object with json, json_object, regex, grammar or choice"
    if not isinstance(constraints, Mapping):
        raise FieldError("structured_outputs", f"{expected}, not {constraints!r:.80}.")
    for key, value in constraints.items():
        if value is None or value is False:
            continue
        if key == "json_object":
            yield "json_schema", {"type": "object"}
        elif key in STRUCTURED_OUTPUTS:
            yield STRUCTURED_OUTPUTS[key], value
        else:
            raise FieldError("structured_outputs", f"{expected}, not {key!r:.80}.")


def _token_id(key: Any) -> Any:
    """JSON's keys are strings. One that is no token id is left for the option's own check."""
    if isinstance(key, str) and key.isdecimal() and len(key) < 10:
        return int(key)
    return key


def _with_enable_thinking(variables: Any, enabled: Any) -> Any:
    """Add Qwen's top-level `enable_thinking` to the variables of the chat template."""
    if not isinstance(enabled, bool):
        raise FieldError("enable_thinking", "enable_thinking must be true or false.")
    if not isinstance(variables, Mapping):
        return variables
    if variables.get("enable_thinking", enabled) != enabled:
        raise FieldError(
            "enable_thinking", "enable_thinking has another value in chat_template_kwargs."
        )
    return {**variables, "enable_thinking": enabled}

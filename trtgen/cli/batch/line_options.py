"""Finding the prompt and its options in one JSON object of a prompt file."""

from collections.abc import Container, Mapping
from typing import Any

from trtgen.errors import ArgumentError, whole_number
from trtgen.inputs.messages import check_conversation
from trtgen.inputs.processor import MAX_N, Options
from trtgen.option_names import FOREIGN_NAMES, translate_options

OPTION_NAMES = frozenset([*Options.__annotations__, "n", *FOREIGN_NAMES])
# Multiple-choice data sets have a field `choices`, which is no request to constrain the answer.
BARE_OPTION_NAMES = OPTION_NAMES - {"choices"}

OPENAI_URLS = "/v1/chat/completions", "/v1/completions"
# These fields of OpenAI's request bodies are no options.
IGNORED_IN_BODY = frozenset(
    [
        *("model", "user", "metadata", "store", "service_tier", "stream", "stream_options"),
        *("prompt_cache_key", "safety_identifier"),
    ]
)


def prompt_and_options(line: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the object's prompt, and its options under trtgen's names."""
    if is_openai_request(line):
        return _openai_request(line)
    bare = {name: value for name, value in line.items() if name in BARE_OPTION_NAMES}
    return _prompt(line), _translated(bare) | _translated(options_object(line))


def is_openai_request(line: Mapping[str, Any]) -> bool:
    """Whether the object is a line of a file for OpenAI's Batch API."""
    return "custom_id" in line and "body" in line and not line.keys() & {"prompt", "messages"}


def adapter_option(line: Any, adapters: Container[str]) -> dict[str, str]:
    """Return the option `adapter` if the line is an OpenAI request whose `model` names one."""
    match line:
        case {"body": {"model": str(model)}} if is_openai_request(line) and model in adapters:
            return {"adapter": model}
    return {}


def options_object(line: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the line's `options` object, or an empty one if that field is the user's own data.

    Data sets keep their candidate answers under that name, as a list or as {"A": ..., "B": ...}.
    """
    options = line.get("options")
    if not isinstance(options, dict) or OPTION_NAMES.isdisjoint(options):
        return {}
    _refuse_unknown(options, "options")
    return options


def _openai_request(line: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    url = line.get("url", OPENAI_URLS[0])
    if url not in OPENAI_URLS:
        raise ArgumentError(f"The url must be {' or '.join(OPENAI_URLS)}, not {url!r:.80}.")
    body = line["body"]
    if not isinstance(body, dict):
        raise ArgumentError(f"The body must be an object, not {body!r:.80}.")
    not_options = {"prompt", "messages", *IGNORED_IN_BODY}
    fields = {name: value for name, value in body.items() if name not in not_options}
    _refuse_unknown(fields, "body")
    return _prompt(body), _translated(fields)


def _prompt(fields: Mapping[str, Any]) -> Any:
    if ("prompt" in fields) == ("messages" in fields):
        raise ArgumentError('It needs either "prompt" or "messages".')
    if "prompt" in fields:
        return fields["prompt"]
    check_conversation(fields["messages"])
    return fields["messages"]


def _refuse_unknown(fields: Mapping[str, Any], where: str) -> None:
    for name, value in fields.items():
        if name not in OPTION_NAMES and value is not None and value is not False:
            raise ArgumentError(f'"{where}" has {name!r:.80}, which is no option.')


def _translated(fields: Mapping[str, Any]) -> dict[str, Any]:
    options = translate_options({name: fields[name] for name in fields if name in OPTION_NAMES})
    if "n" in options:
        options["n"] = whole_number("n", options["n"], 1, MAX_N)
    return options

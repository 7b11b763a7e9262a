"""What a checkpoint says about text: its tokenizer, chat template and defaults for generating."""

import re
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from trtgen.errors import ArgumentError, TrtgenError
from trtgen.models.generation import read_generation
from trtgen.models.source import read_json
from trtgen.models.tokenizer import load_tokenizer, tokenizer_settings
from trtgen.reporting import log

PROCESSOR_TEMPLATE = "chat_template.json"
# For the token that marks a format, those that end a turn in it. Configs may leave some out.
TURN_ENDS = {
    "<|channel|>": ("<|return|>", "<|call|>"),  # Harmony
    "<|tool_call>": ("<turn|>", "<|tool_response>"),  # Gemma 4
}


class Conventions(NamedTuple):
    source: str  # where they come from, for messages
    generation: dict[str, Any]  # the generation config, and the tokenizer's settings
    tokenizer: bytes | None  # as JSON for the tokenizers library
    chat_template: str | None
    special_tokens: dict[str, str]  # such as bos_token, for the template

    def with_template(self, template: str | None) -> "Conventions":
        """With another chat template for every use, if one is given."""
        if template is None:
            return self
        generation = {k: v for k, v in self.generation.items() if k != "tool_use_template"}
        return self._replace(generation=generation, chat_template=template)


def read_template(path: str | PathLike[str]) -> str:
    from jinja2 import Environment, TemplateSyntaxError

    try:
        template = Path(path).read_text("utf-8-sig")
        kinds = {kind for _, kind, _ in Environment().lex(template)}
    except (OSError, TypeError, ValueError, TemplateSyntaxError) as error:
        raise ArgumentError(
            f"Cannot read the chat template {path!s:.200}: {error!s:.200}"
        ) from error
    if "variable_begin" not in kinds or re.match(r'\s*\{\s*"', template):
        raise ArgumentError(f"{path} is no chat template. It must hold only the Jinja text.")
    return template


def read_configs(folder: Path) -> list[dict[str, Any]]:
    paths = folder / "config.json", folder / "generation_config.json"
    return [read_json(path) for path in paths if path.exists()]


def read_conventions(source: str, folder: Path) -> Conventions:
    tokenizer = load_tokenizer(folder)
    # A model that takes images may have a template only for its processor.
    if tokenizer and not tokenizer.chat_template and (path := folder / PROCESSOR_TEMPLATE).exists():
        tokenizer.chat_template = read_json(path).get("chat_template")
        if not isinstance(tokenizer.chat_template, str):
            raise TrtgenError(f"{path} must hold the template's text as chat_template.")
    return conventions_of(source, tokenizer, read_configs(folder))


def conventions_of(source: str, tokenizer: Any, configs: list[dict[str, Any]]) -> Conventions:
    """From a transformers tokenizer or None, and the model and generation configs that exist."""
    start = {"bos_token_id": getattr(tokenizer, "bos_token_id", None)}
    generation = read_generation(configs or [start])
    for config in configs:
        if isinstance(pad := config.get("pad_token_id"), int):
            generation["pad_token_id"] = pad
    if tokenizer is None:
        log.warning(f"{source} comes without a tokenizer, so prompts must be token ids.")
        return Conventions(source, generation, None, None, {})
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TrtgenError(f"The tokenizers library cannot run a {type(tokenizer).__name__}.")
    generation |= tokenizer_settings(tokenizer)
    added = tokenizer.get_added_vocab()
    for sign, names in TURN_ENDS.items():
        if tokenizer.chat_template and added.keys() >= {sign, *names}:
            ends = *generation.get("eos_token_id", ()), *(added[name] for name in names)
            generation["eos_token_id"] = list(dict.fromkeys(ends))
    content, given = tokenizer.backend_tokenizer.to_str().encode(), tokenizer.chat_template
    named = given if isinstance(given, dict) else {"default": given}
    # transformers keeps the BOM of a template's file, which would start every prompt.
    templates = {name: text.removeprefix("\ufeff") for name, text in named.items() if text}
    if "tool_use" in templates:
        generation["tool_use_template"] = templates["tool_use"]
    template = templates.get("default")
    return Conventions(source, generation, content, template, tokenizer.special_tokens_map)

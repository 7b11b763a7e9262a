"""What a checkpoint says about text: its tokenizer, chat template and defaults for generating."""

import re
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from trtgen.errors import ArgumentError, TrtgenError
from trtgen.models.encoders.config import EncoderConfig
from trtgen.models.generation import read_generation
from trtgen.models.source import read_json
from trtgen.models.tokenizer import load_tokenizer, tokenizer_settings
from trtgen.reporting import log

PROCESSOR_TEMPLATE = "chat_template.json"
# Each key is a token that marks a format, and its value has the tokens that end a turn in that
# format. A checkpoint's configs may leave some of those out.
TURN_ENDS = {
    "<|channel|>": ("<|return|>", "<|call|>"),  # Harmony
    "<|tool_call>": ("<turn|>", "<|tool_response>"),  # Gemma 4
}


class Conventions(NamedTuple):
    source: str  # Error messages use this name for the checkpoint.
    generation: dict[str, Any]  # This has the generation config and the tokenizer's settings.
    tokenizer: bytes | None  # This is the content of a tokenizer.json.
    chat_template: str | None
    special_tokens: dict[str, str]  # The chat template gets these, such as bos_token.
    encoder: EncoderConfig | None = None  # This is the vision encoder, once it has been loaded.
    without_encoder: str = "an export has no vision encoder"  # Otherwise this is the reason.

    def with_template(self, template: str | None) -> "Conventions":
        """Replace the chat template, also the one for tools, if `template` is given."""
        if template is None:
            return self
        generation = {k: v for k, v in self.generation.items() if k != "tool_use_template"}
        return self._replace(generation=generation, chat_template=template)


def read_template(path: str | PathLike[str]) -> str:
    """Read a user's chat template file, and refuse one that is not Jinja."""
    from jinja2 import Environment, TemplateSyntaxError

    try:
        template = Path(path).read_text("utf-8-sig")
        kinds = {kind for _, kind, _ in Environment().lex(template)}
    except (OSError, TypeError, ValueError, TemplateSyntaxError) as error:
        raise ArgumentError(
            f"Cannot read the chat template {path!s:.200}: {error!s:.200}"
        ) from error
    is_json = re.match(r'\s*\{\s*"', template)
    if is_json or "variable_begin" not in kinds:
        raise ArgumentError(f"{path} is no chat template. It must hold only the Jinja text.")
    return template


def read_configs(folder: Path) -> list[dict[str, Any]]:
    paths = folder / "config.json", folder / "generation_config.json"
    return [read_json(path) for path in paths if path.exists()]


def read_conventions(source: str, folder: Path) -> Conventions:
    tokenizer = load_tokenizer(folder)
    # A model that takes images may have a template only for its processor.
    path = folder / PROCESSOR_TEMPLATE
    if tokenizer and not tokenizer.chat_template and path.exists():
        tokenizer.chat_template = read_json(path).get("chat_template")
        if not isinstance(tokenizer.chat_template, str):
            raise TrtgenError(f"{path} must hold the template's text as chat_template.")
    return conventions_of(source, tokenizer, read_configs(folder))


def conventions_of(source: str, tokenizer: Any, configs: list[dict[str, Any]]) -> Conventions:
    """Collect the conventions from a transformers tokenizer or None, and from the configs."""
    default_config = {"bos_token_id": getattr(tokenizer, "bos_token_id", None)}
    generation = read_generation(configs or [default_config])
    for config in configs:
        if isinstance(config.get("pad_token_id"), int):
            generation["pad_token_id"] = config["pad_token_id"]
    if tokenizer is None:
        log.warning(f"{source} comes without a tokenizer, so prompts must be token ids.")
        return Conventions(source, generation, None, None, {})
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TrtgenError(f"The tokenizers library cannot run a {type(tokenizer).__name__}.")

    generation |= tokenizer_settings(tokenizer)
    if turn_ends := _turn_end_tokens(tokenizer):
        end_tokens = [*generation.get("eos_token_id", ()), *turn_ends]
        generation["eos_token_id"] = list(dict.fromkeys(end_tokens))
    templates = _named_templates(tokenizer)
    if "tool_use" in templates:
        generation["tool_use_template"] = templates["tool_use"]
    return Conventions(
        source=source,
        generation=generation,
        tokenizer=tokenizer.backend_tokenizer.to_str().encode(),
        chat_template=templates.get("default"),
        special_tokens=tokenizer.special_tokens_map,
    )


def _turn_end_tokens(tokenizer: Any) -> list[int]:
    added = tokenizer.get_added_vocab() if tokenizer.chat_template else {}
    return [
        added[name]
        for sign, names in TURN_ENDS.items()
        if added.keys() >= {sign, *names}
        for name in names
    ]


def _named_templates(tokenizer: Any) -> dict[str, str]:
    given = tokenizer.chat_template
    named = given if isinstance(given, dict) else {"default": given}
    # transformers keeps the BOM of a template's file, which would then start every prompt.
    return {name: text.removeprefix("\ufeff") for name, text in named.items() if text}

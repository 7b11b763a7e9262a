"""What a checkpoint says about text: its tokenizer, chat template and defaults for generating."""

from pathlib import Path
from typing import Any, NamedTuple

from trtgen.errors import TrtgenError
from trtgen.models.source import read_json
from trtgen.models.tokenizer import load_tokenizer, tokenizer_settings
from trtgen.reporting import log

TOKEN_FIELDS = ("bos_token_id", "eos_token_id")
GENERATION_FIELDS = (
    *TOKEN_FIELDS,
    *("max_new_tokens", "stop_strings", "do_sample"),
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
)
# Each with the value that turns it off.
UNUSED_GENERATION_FIELDS = {
    **dict.fromkeys(("num_beams", "typical_p"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "sequence_bias"), None),
}


class Conventions(NamedTuple):
    source: str  # where they come from, for messages
    generation: dict[str, Any]
    tokenizer: bytes | None  # as JSON for the tokenizers library
    chat_template: str | None
    special_tokens: dict[str, str]  # such as bos_token, for the template


def read_configs(folder: Path) -> list[dict[str, Any]]:
    paths = folder / "config.json", folder / "generation_config.json"
    return [read_json(path) for path in paths if path.exists()]


def read_conventions(source: str, folder: Path) -> Conventions:
    return conventions_of(source, load_tokenizer(folder), read_configs(folder))


def conventions_of(source: str, tokenizer: Any, configs: list[dict[str, Any]]) -> Conventions:
    """From a transformers tokenizer or None, and the model and generation configs that exist."""
    own = {name: getattr(tokenizer, name, None) for name in TOKEN_FIELDS}
    generation = _generation(configs or [own])
    if tokenizer is None:
        log.warning(f"{source} comes without a tokenizer, so prompts must be token ids.")
        return Conventions(source, generation, None, None, {})
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TrtgenError(f"The tokenizers library cannot run a {type(tokenizer).__name__}.")
    generation |= tokenizer_settings(tokenizer)
    content, template = tokenizer.backend_tokenizer.to_str().encode(), tokenizer.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    return Conventions(source, generation, content, template, tokenizer.special_tokens_map)


def _generation(configs: list[dict[str, Any]]) -> dict[str, Any]:
    """Older checkpoints have no generation config, and keep these in config.json."""
    model, stored = configs[0], configs[-1]
    fields = {name: ((model.get("text_config") or {}) | model).get(name) for name in TOKEN_FIELDS}
    fields |= {name: stored[name] for name in GENERATION_FIELDS if stored.get(name) is not None}
    for name, neutral in UNUSED_GENERATION_FIELDS.items():
        if stored.get(name) and stored[name] != neutral:
            log.warning(f"trtgen does not apply this checkpoint's {name}={stored[name]}.")
    return {name: value for name, value in fields.items() if value is not None}

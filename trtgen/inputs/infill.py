"""Fill-in-the-middle (FIM): a prompt that asks a code model for the text between two others."""

from collections.abc import Collection

from trtgen.errors import ArgumentError

PREFIX_FIRST = "{0}{prefix}{1}{suffix}{2}"
DEEPSEEK_MARKERS = tuple(f"<\uff5cfim▁{word}\uff5c>" for word in ("begin", "hole", "end"))
# Each format has its markers, and their places around the prefix and the suffix.
FORMATS = {
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"): PREFIX_FIRST,  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"): PREFIX_FIRST,  # StarCoder, Granite
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"): PREFIX_FIRST,  # SantaCoder
    DEEPSEEK_MARKERS: PREFIX_FIRST,
    ("▁<PRE>", "▁<SUF>", "▁<MID>"): "{0} {prefix}{1}{suffix}{2}",  # Code Llama
    ("[SUFFIX]", "[PREFIX]"): "{0}{suffix}{1}{prefix}",  # Codestral
}
# A model that writes one of these tokens has finished the middle, and would start another file.
ENDS = [
    *(marker for markers in FORMATS for marker in markers),
    *("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>"),
    *("<file_sep>", "<fim_pad>", "▁<EOT>"),
]


def infill_prompt(prefix: object, suffix: object, added_tokens: Collection[str]) -> str:
    """Return the prompt in the first format whose markers are all among `added_tokens`."""
    if not (isinstance(prefix, str) and isinstance(suffix, str)):
        raise ArgumentError("suffix must be text, and goes only with a prompt that is text.")
    for markers, layout in FORMATS.items():
        if all(marker in added_tokens for marker in markers):
            return layout.format(*markers, prefix=prefix, suffix=suffix)
    raise ArgumentError(
        "suffix needs a model that can fill in the middle, and this tokenizer has no tokens for "
        "that, such as <|fim_prefix|>."
    )

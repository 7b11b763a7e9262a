"""Fill in the middle: a prompt that asks a code model for the text between two others."""

from collections.abc import Collection

from trtgen.errors import ArgumentError

# Each format's markers, and their order around the prefix {p} and the suffix {s}.
IN_ORDER = "{0}{p}{1}{s}{2}"
FORMATS = {
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"): IN_ORDER,  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"): IN_ORDER,  # StarCoder, Granite
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"): IN_ORDER,  # SantaCoder
    tuple(f"<\uff5cfim▁{word}\uff5c>" for word in ("begin", "hole", "end")): IN_ORDER,  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"): "{0} {p}{1}{s}{2}",  # Code Llama
    ("[SUFFIX]", "[PREFIX]"): "{0}{s}{1}{p}",  # Codestral
}
# With one of these, a model leaves the middle for the next file.
ENDS = [
    *(marker for markers in FORMATS for marker in markers),
    *("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>"),
    *("<file_sep>", "<fim_pad>", "▁<EOT>"),
]


def infill_prompt(prefix: object, suffix: object, added: Collection[str]) -> str:
    """`added` are the tokenizer's added tokens."""
    if not (isinstance(prefix, str) and isinstance(suffix, str)):
        raise ArgumentError("suffix must be text, and goes only with a prompt that is text.")
    for markers, order in FORMATS.items():
        if all(marker in added for marker in markers):
            return order.format(*markers, p=prefix, s=suffix)
    raise ArgumentError(
        "suffix needs a model that can fill in the middle, and this tokenizer has no tokens for "
        "that, such as <|fim_prefix|>."
    )

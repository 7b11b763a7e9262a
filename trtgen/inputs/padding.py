"""Removing the padding from the output of a transformers tokenizer."""

from collections.abc import Collection, Mapping
from itertools import compress, takewhile
from typing import Any, TypeGuard

from trtgen.errors import ArgumentError


def is_encoding(prompt: Any) -> TypeGuard[Mapping[str, Any]]:
    """Return whether a prompt is a tokenizer's output, or a dict like one."""
    return isinstance(prompt, Mapping) and "input_ids" in prompt


def unpadded(ids: Any, mask: Any) -> list[Any]:
    """Return the ids that `mask` marks with 1, in a list or in a list of lists."""
    if not (isinstance(ids, list) and isinstance(mask, list) and len(ids) == len(mask)):
        raise ArgumentError("input_ids and attention_mask must be lists or arrays of one shape.")
    if ids and isinstance(ids[0], list):
        return list(map(unpadded, ids, mask))
    if not all(value in (0, 1) for value in mask):
        raise ArgumentError(f"attention_mask must hold only 0 and 1, not {mask!r:.80}.")
    return list(compress(ids, mask))


def refuse_padding(rows: list[Any], pads: Collection[int]) -> None:
    """Refuse rows that look padded. With no mask, a pad token could also be part of a prompt."""
    if not all(isinstance(row, list) and len(row) == len(rows[0]) for row in rows):
        return
    for pad in pads:
        paddings = {(_num_leading(row, pad), _num_leading(row[::-1], pad)) for row in rows}
        if len(paddings) > 1:
            raise ArgumentError(
                f"The rows start or end with different numbers of the pad token {pad}, so they "
                "look padded. Pass the tokenizer's whole output, or a dict with input_ids and "
                "attention_mask, or a list of prompts without padding."
            )


def _num_leading(row: list[Any], pad: int) -> int:
    return len(list(takewhile(lambda token: token == pad, row)))

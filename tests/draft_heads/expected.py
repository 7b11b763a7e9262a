"""What the makers' own packages draft for the tiny heads of checkpoints.py.

To write `expected.npz` again, install `dflash` and `speculators`, and run
`python -m tests.draft_heads.expected`. It was written with dflash 0.1.0 and speculators 0.9.0.
"""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.checkpoints import logits_of, random_tokens
from tests.draft_heads.checkpoints import CASES, NUM_DRAFTS, write_case

PATH = Path(__file__).with_name("expected.npz")
PROMPT_LENGTH = 118  # The answer crosses the end of the second block of the KV cache.
ANSWER_LENGTH = 20
COLUMNS = slice(0, None, 3)  # Only these tokens' log-probabilities are kept.


class Expected(NamedTuple):
    answer: np.ndarray  # The target's greedy tokens after the prompt.
    drafts: np.ndarray  # The head's greedy drafts after each token of the answer.
    log_probs: np.ndarray  # For each of those drafts.


def prompt():
    return random_tokens(PROMPT_LENGTH, seed=1)


def expected(case):
    with np.load(PATH) as arrays:
        return Expected(*(arrays[f"{case}/{field}"] for field in Expected._fields))


def kept_log_probs(logits):
    return (logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))[..., COLUMNS]


def _compute(case, folder):
    from trtgen.diagnostics.original import load_original
    from trtgen.diagnostics.original_heads import load_original_head
    from trtgen.models.draft_heads.catalog import method_of

    checkpoint, speculate = write_case(case, folder)
    target = load_original(checkpoint)
    if speculate == "mtp":
        head = load_original_head("mtp", checkpoint, target, checkpoint)
    else:
        head = load_original_head(method_of(str(speculate)), speculate, target, checkpoint)

    tokens, all_drafts, all_logits = prompt(), [], []
    for _ in range(ANSWER_LENGTH):
        tokens.append(int(logits_of(target, tokens)[-1].argmax()))
        drafts = [0] * NUM_DRAFTS
        for _ in range(NUM_DRAFTS):  # Each round settles one more draft.
            logits = head.logits(tokens, drafts)
            drafts = logits.argmax(axis=1).tolist()
        all_drafts.append(drafts)
        all_logits.append(logits)
    answer = np.array(tokens[PROMPT_LENGTH:])
    return Expected(answer, np.array(all_drafts), kept_log_probs(np.array(all_logits)))


if __name__ == "__main__":
    arrays = {}
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            fields = _compute(case, Path(folder))._asdict()
        arrays |= {f"{case}/{field}": array for field, array in fields.items()}
    np.savez_compressed(PATH, **arrays)

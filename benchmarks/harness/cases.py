"""The cases of the workloads benchmark, and the context and KV cache that they need."""

from typing import NamedTuple

from harness.models import Model

STEP_BATCHES = (1, 8, 32, 64, 128, 256)
PROMPT_LENGTHS = (128, 512, 1000, 2000, 8000, 30000)
OTHER_PROMPT_LENGTH = 1900  # A target for FP8 has this length, which runs only if it is named.
DRAFT_BATCHES = (1, 8)
THROUGHPUT_BATCHES = (1, 8, 64, 256)

STEPS = [f"step-{batch}" for batch in STEP_BATCHES]
TTFT = [f"ttft-{length}" for length in PROMPT_LENGTHS]
DRAFTS = [f"draft-{batch}" for batch in DRAFT_BATCHES]
THROUGHPUT = [f"throughput-{batch}" for batch in THROUGHPUT_BATCHES]
USUAL = ["lone", *STEPS, "mixed", *TTFT, "arrivals", "chats"]
FULL_BATCH = ["mixed", "mixed-short", "mixed-long", "sweep", "http"]
OVER_HTTP = ["http", "http-streams"]
BY_NAME = [f"ttft-{OTHER_PROMPT_LENGTH}", "images", "sustained", "http-streams"]
TRTGEN_ONLY = [*THROUGHPUT, "capacity", "thread", "idle", "idle-8"]
# They run in this order. The profiler of "idle" can slow down the launches after it.
CASES = list(dict.fromkeys([*USUAL, *DRAFTS, *BY_NAME, *FULL_BATCH, *TRTGEN_ONLY]))
GROUPS = {
    "usual": USUAL,
    "all": [*USUAL, *FULL_BATCH],
    "steps": STEPS,
    "ttft": TTFT,
    "drafts": DRAFTS,
    "throughput": THROUGHPUT,
    "speculation": ["lone", *DRAFTS, "thread", "idle", "idle-8"],
} | {case: [case] for case in CASES}

LARGE_MODEL = 4e9  # A model with more parameters than this gets lighter traffic.
MIN_PROMPT_ROOM = 4000


class Plan(NamedTuple):
    """What both peers are asked to run on one model."""

    model: Model
    cases: list[str]
    seconds: float  # This scales the cases that last a set time.
    num_requests: int  # The number of requests that the mixed workload sends at once.
    max_context: int
    num_sequences: int  # The most that any case runs at once.
    cache_bytes: int


def plan_for(model: Model, groups: list[str], seconds: float, num_requests: int | None) -> Plan:
    """Keep the cases that fit the model, and size a KV cache that has room for each of them."""
    if num_requests is None:
        num_requests = 128 if model.num_parameters > LARGE_MODEL else 256
    chosen = {case for group in groups for case in GROUPS[group]}
    all_lengths = [*PROMPT_LENGTHS, OTHER_PROMPT_LENGTH]
    chosen -= {f"ttft-{n}" for n in all_lengths if n + 2 > model.max_positions}
    prompt_lengths = [n for n in all_lengths if f"ttft-{n}" in chosen]
    longest_prompt = max([MIN_PROMPT_ROOM, *prompt_lengths])
    max_context = min(longest_prompt + 96, model.max_positions)

    needs = [_needs(case, model, num_requests) for case in chosen]
    needs.append((1, max(longest_prompt, 2 * MIN_PROMPT_ROOM)))
    num_sequences = max(sequences for sequences, _ in needs)
    num_tokens = max(tokens for _, tokens in needs)
    return Plan(
        model=model,
        cases=[case for case in CASES if case in chosen],
        seconds=seconds,
        num_requests=num_requests,
        max_context=max_context,
        num_sequences=num_sequences,
        cache_bytes=_cache_bytes(model, num_sequences, num_tokens, max_context),
    )


def _needs(case: str, model: Model, num_requests: int) -> tuple[int, int]:
    """Return the numbers of sequences and of tokens that a case keeps in the KV cache."""
    kind, _, size = case.partition("-")
    tokens_per_sequence = {"step": 160, "draft": 1024, "throughput": 448, "idle": 256}
    if size and kind in tokens_per_sequence:
        return int(size), int(size) * tokens_per_sequence[kind]
    if case in ("arrivals", "chats", "images"):
        return 32, 32 * 1024
    if case in (*FULL_BATCH, *OVER_HTTP):
        return num_requests, int(num_requests * 640 * min(1, model.max_positions / 2048))
    return 1, 0


def _cache_bytes(model: Model, num_sequences: int, num_tokens: int, max_context: int) -> int:
    if model.head:  # vLLM keeps a recurrent state for each draft.
        num_sequences *= 1 + model.head.num_drafts
    else:  # The warm-up sends this many requests at once.
        num_sequences = max(num_sequences, 64)
    num_sequences = min(num_sequences, model.settings.get("max_batch", num_sequences))
    num_tokens = min(num_tokens, num_sequences * max_context)
    window = model.sliding_window or max_context
    sequence_bytes = model.sequence_bytes * min(max_context, window) // window
    return (num_tokens + 256) * model.token_bytes + (num_sequences + 16) * sequence_bytes

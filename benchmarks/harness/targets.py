"""The project's targets, and what each of trtgen's figures is compared with."""

from collections.abc import Iterator
from typing import NamedTuple

from harness import Row
from harness.checkpoints import KV_CACHES, NUM_DRAFTS
from harness.figures import MAIN_MODELS, Figures
from harness.shapes import LLAMA_LIKE

HYBRID_AND_MOE_MODELS = ("qwen3.5-4b", "qwen3-30b-a3b", "gpt-oss-20b")
HEADS = [*NUM_DRAFTS, *(f"{method}-adaptive" for method in NUM_DRAFTS)]

# The figure that counts, by how the case's name begins. The first match wins.
METRICS = {
    "lone": "ITL p50",
    "sustained": "ITL mean",
    "step": "step",
    "draft": "step",
    "mixed": "tokens/s",
    "ttft": "TTFT p50",
    "arrivals": "ITL p99",
    "those arrivals": "served",
    "image": "TTFT p50",
    "beside images": "ITL p99",
    "chats": "tokens/s",
    "http-lone": "ITL p50",
    "http-streams": "tokens/s",
    "http": "rate",
    "first start": "seconds",
    "later start": "seconds",
}
HIGHER_IS_BETTER = ("tokens/s", "rate", "served", "tokens/GiB", "tokens reached", "share freed")

# Each target in these two tables is trtgen's figure over vLLM's. The first has one for each of
# the MAIN_MODELS.
MAIN_AGAINST_VLLM = {
    "lone": (0.2, 0.7, 0.9),
    "sustained": (None, None, 0.92),
    "arrivals": (0.33, 0.33, 0.5),
    "those arrivals": (1, 1, 1),
    **dict.fromkeys(["mixed", "mixed-short", "mixed-long"], (3.0, 1.5, 0.9)),
    **dict.fromkeys(["ttft-128", "ttft-512", "ttft-1000", "ttft-2000"], (0.3, 0.9, 1.1)),
    "ttft-8000": (None, 1.25, 1.25),
    "ttft-30000": (None, 1.0, 1.25),
    **dict.fromkeys(["first start", "later start"], (0.4, 0.5, 0.7)),
}
OTHERS_AGAINST_VLLM = {
    "llama-8b-int4": {"lone": 0.7},
    "llama-8b-fp8": {"lone": 0.85},
    "llama-8b-fp8+kv-fp8": {"lone": 0.8, "mixed": 1.2, "ttft-1900": 0.85, "ttft-30000": 1.1},
    "qwen3.5-4b": {"lone": 0.8, "mixed": 1.0},
    "llama-1b+dflash": {"draft-1": 0.5, "draft-8": 0.6},
    "llama-1b+eagle3": {"draft-1": 0.5, "draft-8": 0.6},
    "llama-8b-int4+dflash": {"draft-1": 0.65, "draft-8": 0.9},
    "llama-8b-fp8+dflash": {"draft-1": 0.9, "draft-8": 1.0},
    "llama-8b+dflash": {"draft-1": 1.0, "draft-8": 1.1},
    "llama-8b+eagle3": {"draft-1": 0.95, "draft-8": 1.0},
    "llama-8b+lora1": {"lone": 1.0},
    "llama-1b+lora16": {"mixed": 1.5},
    "qwen3.5-4b+images": {"image": 0.7, "beside images": 0.33},
    "qwen3.5-4b+mtp": {"draft-1": 0.8, "draft-8": 0.8},
}
HYBRID_AND_MOE_AGAINST_VLLM = {"lone": 0.8, "mixed": 0.8}

SPEED_UP_OVER_FP16 = {
    "int4": {"step-1": 1.8, "step-8": 1.6, "step-32": 1.2},
    "fp8": {"step-1": 1.55, "step-8": 1.3, "step-32": 1.15},
}
SPEED_UP_IN_OTHER_CASES = 0.85
AGAINST_A_LLAMA = 1.1
AGAINST_THE_FLOOR = 2  # This is for hybrid and MoE models that vLLM did not run.
P99_OVER_P50 = 1.05
BESIDE_A_THREAD = 1.1
WITH_A_USELESS_HEAD = 0.97
IDLE_MICROSECONDS = 10
AGAINST_NO_ADAPTER = {("llama-8b+lora1", "lone"): 1.15}
NVFP4_AGAINST_INT4 = {"lone": 1.15}
TOKENS_IN_8_BITS = 1.9

# Two runs of the same code differ by this share, so a figure within it counts as no worse.
NOISE = 0.03
CASES_AGAINST_THE_BASELINE = ("lone", "mixed", "http-streams")
FASTER_THAN_THE_BASELINE = {("llama-8b-int4", "lone", "ITL p50"): 0.8}  # It is commit 2f9f5b2.
ENCODER_START_SECONDS = 20

# These bound the figures themselves, and not a ratio.
SMALL_CARD_CONTEXTS = {"qwen3-8b-int4": 8192, "gpt-oss-20b": 16384}
BUILD_PER_CHECKPOINT_GIB = 1.5
BUILD_EXTRA_GIB = 2
LIVE_WEIGHTS = {
    "llama-1b": {"update": 0.2},
    "llama-8b": {"update": 1, "sleep": 2, "wake": 2, "share freed": 0.9},
}


class Comparison(NamedTuple):
    title: str  # Comparisons with one title share a table.
    metric: str
    against: float | None
    target: float | None  # This bounds the ratio.
    is_speed_up: bool = False  # The ratio is then the other time over trtgen's.
    more_columns: Row | None = None

    def row(self, ours: float) -> Row:
        ratio = None
        if self.against:
            ratio = self.against / ours if self.is_speed_up else ours / self.against
        row = {"figure": self.metric, "trtgen": ours, "against": self.against, "ratio": ratio}
        if self.target:
            is_minimum = self.is_speed_up or self.metric in HIGHER_IS_BETTER
            row["target"] = f"{'at least' if is_minimum else 'at most'} {self.target}"
            if ratio is not None:
                is_met = ratio >= self.target if is_minimum else ratio <= self.target
                row["met"] = "yes" if is_met else "**no**"
        return row | (self.more_columns or {})


def compare_all(figures: Figures) -> Iterator[tuple[str, Row]]:
    """Yield a row for each comparison, with the title of its table."""
    for model, case in figures.cases:
        if model.startswith(LLAMA_LIKE):  # These only serve as yardsticks.
            continue
        for compare in (
            _with_a_peer,
            _with_fp16,
            _with_int4,
            _of_a_lone_stream,
            _of_speculation,
            _of_adapters,
            _of_images,
            _of_memory,
            _of_live_weights,
            _with_the_baseline,
        ):
            for comparison in compare(figures, model, case):
                ours = figures.get(model, case, comparison.metric)
                if ours is not None:
                    yield comparison.title, {"model": model, "case": case} | comparison.row(ours)


def _metric_of(case: str) -> str | None:
    return next((metric for start, metric in METRICS.items() if case.startswith(start)), None)


def _target_against_vllm(model: str, case: str) -> float | None:
    if model in MAIN_MODELS and case in MAIN_AGAINST_VLLM:
        return MAIN_AGAINST_VLLM[case][MAIN_MODELS.index(model)]
    if model in OTHERS_AGAINST_VLLM:
        return OTHERS_AGAINST_VLLM[model].get(case)
    if model.startswith(HYBRID_AND_MOE_MODELS):
        return HYBRID_AND_MOE_AGAINST_VLLM.get(case)
    return None


def _with_a_peer(figures: Figures, model: str, case: str) -> Iterator[Comparison]:
    metric = _metric_of(case)
    if not metric:
        return
    if llama := figures.get(LLAMA_LIKE + model, case, metric):
        yield Comparison("Against a Llama of the same size", metric, llama, AGAINST_A_LLAMA)
    else:
        vllm = figures.get(model, case, metric, "vllm")
        yield Comparison("Against vLLM", metric, vllm, _target_against_vllm(model, case))


def _with_fp16(figures: Figures, model: str, case: str) -> Iterator[Comparison]:
    fp16_model, _, quantization = model.rpartition("-")
    metric = _metric_of(case)
    if quantization not in SPEED_UP_OVER_FP16 or metric not in ("step", "TTFT p50"):
        return
    vllm_fp16 = figures.get(fp16_model, case, metric, "vllm")
    vllm_quantized = figures.get(model, case, metric, "vllm")
    yield Comparison(
        "Speed-up over FP16",
        metric,
        against=figures.get(fp16_model, case, metric),
        target=SPEED_UP_OVER_FP16[quantization].get(case, SPEED_UP_IN_OTHER_CASES),
        is_speed_up=True,
        more_columns={"vLLM's": vllm_fp16 and vllm_quantized and vllm_fp16 / vllm_quantized},
    )


def _with_int4(figures: Figures, model: str, case: str) -> Iterator[Comparison]:
    metric = _metric_of(case)
    if "-nvfp4" in model and metric:
        int4 = figures.get(model.replace("-nvfp4", "-int4"), case, metric)
        yield Comparison("NVFP4 against int4", metric, int4, NVFP4_AGAINST_INT4.get(case))


def _of_a_lone_stream(figures: Figures, model: str, case: str) -> Iterator[Comparison]:
    if case not in ("lone", "sustained") or figures.get(LLAMA_LIKE + model, case, "ITL p50"):
        return
    has_head = model.partition("+")[2] in HEADS
    is_hybrid_or_moe = model.startswith(HYBRID_AND_MOE_MODELS)
    if case == "lone" and not has_head:
        floor = figures.get(model, "load", "floor (ms)")
        has_target = is_hybrid_or_moe and not figures.get(model, case, "ITL p50", "vllm")
        target = AGAINST_THE_FLOOR if has_target else None
        yield Comparison("A lone stream against the floor", "ITL p50", floor, target)
    target = P99_OVER_P50 if has_head or is_hybrid_or_moe or case == "sustained" else None
    p50 = figures.get(model, case, "ITL p50")
    yield Comparison("A lone stream's p99 against its p50", "ITL p99", p50, target)


def _of_speculation(figures: Figures, model: str, case: str) -> Iterator[Comparison]:
    if case == "thread":
        quiet = figures.get(model, case, "quiet request")
        yield Comparison("Beside a thread that computes", "request", quiet, BESIDE_A_THREAD)
    elif case == "idle":
        yield Comparison("The GPU's idle time between steps", "idle p50 (us)", IDLE_MICROSECONDS, 1)
    elif case.startswith("throughput") and model.endswith("-adaptive"):
        without = figures.get(model.partition("+")[0], case, "tokens/s")
        yield Comparison("A useless head against none", "tokens/s", without, WITH_A_USELESS_HEAD)


def _of_adapters(figures: Figures, model: str, case: str) -> Iterator[Comparison]:
    base, has_adapters, _ = model.partition("+lora")
    metric = _metric_of(case)
    if has_adapters and metric:
        plain = figures.get(base, case, metric)
        yield Comparison(
            "Adapters against none", metric, plain, AGAINST_NO_ADAPTER.get((model, case))
        )


def _of_images(figures: Figures, model: str, case: str) -> Iterator[Comparison]:
    base, has_encoder, _ = model.partition("+images")
    metric = _metric_of(case)
    if not (has_encoder and metric):
        return
    plain = figures.get(base, case, metric)
    if case in ("lone", "mixed"):
        yield Comparison("Text beside a vision encoder", metric, plain, _no_worse(metric))
    elif case == "first start":
        limit = plain and plain + ENCODER_START_SECONDS
        title = (
            f"A start with a vision encoder, against {ENCODER_START_SECONDS} s more than without"
        )
        yield Comparison(title, metric, limit, 1)


def _of_memory(figures: Figures, model: str, case: str) -> Iterator[Comparison]:
    base, _, feature = model.partition("+")
    if case == "capacity" and feature in KV_CACHES:
        # Quantized weights do not change the KV cache, so the FP16 model serves as well.
        plain = figures.get(base, case, "tokens/GiB")
        plain = plain or figures.get(base.rpartition("-")[0], case, "tokens/GiB")
        yield Comparison("A KV cache in 8 bits against 16", "tokens/GiB", plain, TOKENS_IN_8_BITS)
    elif case == "small card" and model in SMALL_CARD_CONTEXTS:
        yield Comparison("Context on a small card", "tokens reached", SMALL_CARD_CONTEXTS[model], 1)
    elif case == "build" and (checkpoint := figures.get(model, case, "checkpoint GiB")):
        limit = BUILD_PER_CHECKPOINT_GIB * checkpoint + BUILD_EXTRA_GIB
        yield Comparison("A build's host memory against its limit", "host GiB", limit, 1)


def _of_live_weights(figures: Figures, model: str, case: str) -> Iterator[Comparison]:
    if case.startswith("round"):
        for metric, limit in LIVE_WEIGHTS.get(model, {}).items():
            yield Comparison("Live weights against their limits, in s", metric, limit, 1)


def _with_the_baseline(figures: Figures, model: str, case: str) -> Iterator[Comparison]:
    for metric in ("ITL p50", "ITL p99") if case == "lone" else (_metric_of(case),):
        if before := metric and figures.get(model, case, metric, "baseline"):
            target = _no_worse(metric) if case in CASES_AGAINST_THE_BASELINE else None
            target = FASTER_THAN_THE_BASELINE.get((model, case, metric), target)
            yield Comparison("Against the baseline", metric, before, target)


def _no_worse(metric: str) -> float:
    return 1 - NOISE if metric in HIGHER_IS_BETTER else 1 + NOISE

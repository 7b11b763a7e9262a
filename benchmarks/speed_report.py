"""The speed benchmark's results. A time is reported only if its logits agree with the reference."""

import numpy as np
from numpy.typing import NDArray

from racers import Case
from tables import Row, heading, table

REFERENCE, INT8 = "transformers", "trtgen-int8"
PEERS = ("torch-compiled", "onnxruntime", "transformers-static", "transformers")
TOLERANCE, COMPARED = 0.1, 20  # a wrong model is off by 1 or more
INT8_TOLERANCE = 0.3  # many layers of random weights magnify its rounding

STEP_COLUMNS = {name: (name, ".3f") for name in ("trtgen", *PEERS, "floor")}
STEP_COLUMNS |= {"trtgen / best peer": ("ratio", ".2f")}
EXTRA_COLUMNS = {
    "top_p over greedy (us)": ("top_p_us", ".0f"),
    "first token (ms)": ("first_token_ms", ".2f"),
    "after a pause (ms)": ("first_token_idle_ms", ".2f"),
    "GPU (MiB)": ("gpu_mib", "d"),
    "weights (MiB)": ("weights_mib", ".0f"),
    "weights and cache (MiB)": ("weights_and_cache_mib", ".0f"),
    "host while building (MiB)": ("host_mib", ".0f"),
    "checkpoint (MiB)": ("checkpoint_mib", ".0f"),
}
INT8_COLUMNS = {"16 bits": ("trtgen", ".3f"), "8 bits": (INT8, ".3f"), "gain": ("gain", ".2f")}
SPECULATION_COLUMNS = {
    "answers that do not loop": ("counted", "s"),
    "with the same tokens": ("same", "d"),
    "plain (tokens/s)": ("plain", ",.0f"),
    "speculative": ("speculative", ",.0f"),
    "gain": ("gain", ".2f"),
    "accepted": ("accepted", ".0%"),
}
START_COLUMNS = {
    "first start (s)": ("first_s", ".1f"),
    "its host memory (MiB)": ("first_mib", ".0f"),
    "later start (s)": ("later_s", ".1f"),
}


def disagreement(logprobs: NDArray[np.float32], reference: NDArray[np.float32]) -> float:
    """The error in the best tokens' log-probabilities, over the spread of the logits."""
    best = np.argsort(-logprobs)[:COMPARED]  # NaN sorts last
    return float(np.sqrt(np.mean((logprobs[best] - reference[best]) ** 2)) / reference.std())


def summarize(rows: list[Row], floors: dict[tuple[str, Case], float]) -> Row:
    outcomes = {(row["model"], row["contestant"]): row.get("outcomes", {}) for row in rows}
    problems = [f"{r['model']}, {r['contestant']}: {r['error']}" for r in rows if "error" in r]
    steps = []
    for (model, case), floor in floors.items():
        step = {"model": model, **case._asdict(), "floor": floor * 1e3, "disagreement": {}}
        reference = outcomes.get((model, REFERENCE), {}).get(case)
        for name in ("trtgen", INT8, *PEERS):
            if reference and (outcome := outcomes.get((model, name), {}).get(case)):
                error = step["disagreement"][name] = disagreement(
                    outcome.logprobs, reference.logprobs
                )
                if error <= (INT8_TOLERANCE if name == INT8 else TOLERANCE):
                    step[name] = outcome.step * 1e3
                else:
                    problems.append(f"{model}, {name}, {case}: its logits are off by {error:.2g}.")
        if "trtgen" in step:
            step["ratio"] = step["trtgen"] / min(step[name] for name in PEERS if name in step)
            step["gain"] = step["trtgen"] / step[INT8] if INT8 in step else None
        steps.append(step)
    extras = [row | {"outcomes": None} for row in rows if row["contestant"] not in PEERS]
    return {"steps": steps, "extras": extras, "problems": problems}


def tables(results: Row) -> str:
    bandwidth = f"A copy moves {results['bandwidth'] / 1e12:.2f} TB/s."
    lines = [
        heading(results["machine"]),
        "",
        f"{bandwidth} Steps in {results['dtype']}, in ms:",
        "",
    ]
    lines += [*table(("model", "position", "batch"), STEP_COLUMNS, results["steps"]), ""]
    quantized = [step for step in results["steps"] if INT8 in step]
    lines += [*table(("model", "position", "batch"), INT8_COLUMNS, quantized), ""]
    keys = "model", "proposals", "work"
    lines += [*table(keys, SPECULATION_COLUMNS, results["speculation"]), ""]
    lines += [*table(("model", "contestant"), EXTRA_COLUMNS, results["extras"]), ""]
    lines += [*table(("model",), START_COLUMNS, [results["start"]]), ""]
    return "\n".join(lines + [f"- {problem}" for problem in results["problems"]])

"""The elementwise work before and after the attention kernel and the gated delta rule kernel."""

import numpy as np

from trtgen.graph.builder import FLOAT32, Value
from trtgen.graph.modules import Modules


def normalize_qkv(modules: Modules, qkv: Value, positions: Value) -> Value:
    """Apply QK-norm, the value norm and the queries' scaling by position to the QKV projection.

    Each operation runs on all heads, and a mask keeps its result for the heads that it is meant
    for. TensorRT makes one kernel of that, where slices and a concatenation would take three.
    """
    config = modules.config
    widths = config.qkv_parts
    if config.qk_norm_across_heads or config.keys_as_values:
        qkv = _rebuild_from_parts(modules, qkv)
        if config.keys_as_values and "key" in widths:
            widths = widths | {"value": widths["key"]}

    head_counts = [width // config.head_dim for width in widths.values()]
    part_of_head = np.repeat(list(widths), head_counts)[:, None]
    heads = qkv.reshape(-1, len(part_of_head), config.head_dim)
    result = heads
    if config.qk_norm and not config.qk_norm_across_heads:
        for part in ("query", "key"):
            if part in widths:
                normed = modules.norm(heads, f"layer.{part}_norm")
                result = normed.where(part_of_head == part, result)
    if config.value_norm and "value" in widths:
        normed = modules.norm(heads, "layer.value_norm", gain="none")
        result = normed.where(part_of_head == "value", result)
    if config.query_growth:
        periods = (positions / config.query_period).cast(FLOAT32).reshape(-1, 1, 1)
        scaled = result * ((periods + 1).op("Log") * config.query_growth + 1)
        result = scaled.where(part_of_head == "query", result)
    return result.reshape(-1, config.qkv_width)


def _rebuild_from_parts(modules: Modules, qkv: Value) -> Value:
    """Do the work that needs slices: copy the keys as values, and norm across heads."""
    config = modules.config
    parts = {}
    start = 0
    for part, width in config.qkv_parts.items():
        parts[part] = qkv.slice(1, start, start + width)
        start += width
    if config.keys_as_values and "key" in parts:
        parts["value"] = parts["key"]
    if config.qk_norm and config.qk_norm_across_heads:
        for part in ("query", "key"):
            if part in parts:
                parts[part] = modules.norm(parts[part], f"layer.{part}_norm")
    first, *rest = parts.values()
    return first.concat(1, *rest)


def delta_gates(modules: Modules, projection: Value) -> Value:
    """Compute the gated delta rule's beta for each value head, followed by each head's log decay.

    As in `normalize_qkv`, both formulas run on all columns, and a mask picks between them.
    """
    assert modules.config.delta
    num_heads = modules.config.delta.value_heads
    is_beta = np.arange(2 * num_heads) < num_heads
    if modules.uses_gemv:  # A GEMV's epilogue works on columns.
        is_beta = is_beta[:, None]

    def activate(projection: Value, dt_bias: Value, a_log: Value) -> Value:
        dt = projection + dt_bias
        # This form of softplus cannot overflow.
        softplus = dt.op("Relu") + ((dt.op("Abs") * -1).op("Exp") + 1).op("Log")
        beta = projection.op("Sigmoid")
        log_decay = softplus * a_log.op("Exp") * -1
        return beta.where(is_beta, log_decay)

    def for_both_halves(weight: str) -> Value:
        return modules.vectors[weight].cast(FLOAT32).broadcast(2, num_heads).reshape(-1)

    dt_bias = for_both_halves("layer.decay.bias")
    a_log = for_both_halves("layer.decay.weight")
    return modules.matmul.epilogue(activate, projection, dt_bias, a_log)


def apply_output_gate(modules: Modules, x: Value, qkv: Value) -> Value:
    """Gate the output of attention or of the delta rule with the last columns of `qkv`."""
    config = modules.config
    gate = qkv.slice(1, config.qkv_width - config.attention_width, config.qkv_width)
    if config.recurrent and config.delta:
        heads = x.reshape(-1, config.delta.value_heads, config.delta.value_dim)
        heads = modules.norm(heads, "layer.delta_norm", gain="weight")
        # With the sigmoid below, this makes a SiLU.
        x = heads.reshape(-1, config.attention_width) * gate
    return modules.materialize(x * gate.op("Sigmoid"))

"""The elementwise work on either side of attention, and of the delta rule."""

import numpy as np

from trtgen.graph.builder import FLOAT32, Value
from trtgen.graph.modules import Modules


def prepared_heads(modules: Modules, qkv: Value, positions: Value) -> Value:
    """The queries, keys and values, with their norms and scales.

    Each part's work is done on all heads and kept for its own. That is one kernel, and not three.
    """
    config, dim, sizes, at = modules.config, modules.config.head_dim, modules.config.qkv_parts, 0
    normed = [name for name in ("query", "key") if config.qk_norm and name in sizes]
    if config.qk_norm_across_heads or config.keys_as_values:
        parts = {name: qkv.slice(1, at, at := at + rows) for name, rows in sizes.items()}
        if config.keys_as_values and "key" in parts:
            parts["value"], sizes = parts["key"], sizes | {"value": sizes["key"]}
        if config.qk_norm_across_heads:
            parts |= {name: modules.norm(parts[name], f"layer.{name}_norm") for name in normed}
            normed = []
        first, *rest = parts.values()
        qkv = first.concat(1, *rest)

    owners = np.repeat([*sizes], [rows // dim for rows in sizes.values()])[:, None]
    result = heads = qkv.reshape(-1, len(owners), dim)
    for name in normed:
        result = modules.norm(heads, f"layer.{name}_norm").where(owners == name, result)
    if config.value_norm and "value" in sizes:
        values = modules.norm(heads, "layer.value_norm", gain="none")
        result = values.where(owners == "value", result)
    if config.query_growth:
        periods = (positions / config.query_period).cast(FLOAT32).reshape(-1, 1, 1)
        grown = result * ((periods + 1).op("Log") * config.query_growth + 1)
        result = grown.where(owners == "query", result)
    return result.reshape(-1, config.qkv_width)


def delta_gates(modules: Modules, gates: Value) -> Value:
    """For each value head, how strongly a token is written. Then the logarithms of their decays."""
    assert modules.config.delta
    count = modules.config.delta.value_heads
    is_strength = (np.arange(2 * count) < count).reshape((-1, 1) if modules.one_token else -1)

    def activated(gates: Value, bias: Value, rate: Value) -> Value:
        step = gates + bias
        softplus = step.op("Relu") + ((step.op("Abs") * -1).op("Exp") + 1).op("Log")  # no overflow
        return gates.op("Sigmoid").where(is_strength, softplus * rate.op("Exp") * -1)

    vectors = (modules.weights[f"layer.decay.{name}"].cast(FLOAT32) for name in ("bias", "weight"))
    twice = (vector.broadcast(2, count).reshape(-1) for vector in vectors)
    return modules.products.then(activated, gates, *twice)


def gated_result(modules: Modules, x: Value, qkv: Value) -> Value:
    config = modules.config
    gate = qkv.slice(1, config.qkv_width - config.attention_width, config.qkv_width)
    if config.recurrent and (delta := config.delta):
        heads = x.reshape(-1, delta.value_heads, delta.value_dim)
        x = modules.norm(heads, "layer.delta_norm", gain="weight").reshape(
            -1, config.attention_width
        )
        x *= gate
    return modules.once(x * gate.op("Sigmoid"))

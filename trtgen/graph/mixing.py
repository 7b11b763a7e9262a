"""The elementwise work on either side of attention, and of the delta rule."""

from trtgen.graph.builder import FLOAT32, Value
from trtgen.graph.modules import Modules


def prepared_heads(modules: Modules, qkv: Value, positions: Value) -> Value:
    """The queries, keys and values, with their norms and scales."""
    spec, dim, at = modules.spec, modules.spec.head_dim, 0
    heads = qkv.reshape(-1, sum(spec.qkv_parts.values()) // dim, dim)
    parts = {n: heads.slice(1, at, at := at + rows // dim) for n, rows in spec.qkv_parts.items()}
    if spec.keys_as_values and "key" in parts:
        parts["value"] = parts["key"]
    for name, rows in spec.qkv_parts.items():
        if spec.qk_norm and name in ("query", "key") and spec.qk_norm_across_heads:
            normed = modules.norm(parts[name].reshape(-1, rows), f"layer.{name}_norm")
            parts[name] = normed.reshape(-1, rows // dim, dim)
        elif spec.qk_norm and name in ("query", "key"):
            parts[name] = modules.norm(parts[name], f"layer.{name}_norm")
    if spec.value_norm and "value" in parts:
        parts["value"] = modules.norm(parts["value"], "layer.value_norm", gain="none")
    if spec.query_growth:
        periods = (positions / spec.query_period).cast(FLOAT32).reshape(-1, 1, 1)
        parts["query"] *= (periods + 1).op("Log") * spec.query_growth + 1
    first, *rest = parts.values()
    return (first.concat(1, *rest) if rest else first).reshape(-1, spec.qkv_width)


def delta_gates(modules: Modules, gates: Value) -> Value:
    """For each value head, how strongly a token is written. Then the logarithms of their decays."""
    assert modules.spec.delta
    strength, step = gates.split(1, 2 * modules.spec.delta.value_heads, 2)
    step += modules.weights["layer.decay.bias"]
    softplus = step.op("Relu") + ((step.op("Abs") * -1).op("Exp") + 1).op("Log")  # no overflow
    rate = modules.weights["layer.decay.weight"].cast(FLOAT32).op("Exp")
    return strength.op("Sigmoid").concat(1, softplus * rate * -1)


def gated_result(modules: Modules, x: Value, qkv: Value) -> Value:
    spec = modules.spec
    gate = qkv.slice(1, spec.qkv_width - spec.mixed_width, spec.qkv_width)
    if spec.recurrent and (delta := spec.delta):
        heads = x.reshape(-1, delta.value_heads, delta.value_dim)
        x = modules.norm(heads, "layer.delta_norm", gain="weight").reshape(-1, spec.mixed_width)
        x *= gate
    return modules.once(x * gate.op("Sigmoid"))

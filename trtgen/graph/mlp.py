"""A layer's MLP, dense or of experts."""

from functools import partial

from trtgen.graph.builder import FLOAT32, Value
from trtgen.graph.calls import Route
from trtgen.graph.matmuls import total
from trtgen.graph.modules import Modules
from trtgen.models.config import Activation, Experts

HEADROOM = 16  # a model's largest values pass through the MLP's last product, scaled down by this


def mlp(modules: Modules, x: Value, norm: str | None) -> Value:
    config = modules.config
    if not (config.sparse and (experts := config.experts)):
        return _dense(modules, x, norm)
    if experts.own_norms:
        routed = modules.norm(x, "layer.router_norm") * config.hidden**-0.5
        y = _sparse(modules, experts, modules.norm(x, "layer.experts_norm"), modules.once(routed))
        shared = modules.norm(_dense(modules, x, norm), "layer.shared_output_norm")
        return modules.norm(y, "layer.experts_output_norm") + shared
    x = modules.norm(x, norm, once=True) if norm else x
    rounded = x.cast(modules.dtype).cast(FLOAT32)  # so the router's plan writes the experts' input
    y = _sparse(modules, experts, rounded, rounded)
    if not config.intermediate:
        return y
    shared = _dense(modules, rounded, None)
    if experts.shared_gate:  # if it read `rounded` too, a product would store that for each output
        shared *= (x * modules.weights["layer.shared_gate.weight"]).sum(1).expand(1).op("Sigmoid")
    return y + shared


def layer_input(modules: Modules, x: Value, tokens: Value, embedded: Value) -> Value:
    """What a layer's own embedding of the tokens adds to its output."""
    config = modules.config
    projected = modules.linear(embedded, "layer.input_projection") * config.hidden**-0.5
    own = modules.matrices["layer.input_embedding"].take(tokens) * config.layer_input**0.5
    own = (own + modules.norm(projected, "layer.input_norm")) * 2**-0.5
    gate = _activated(config.activation, modules.linear(x, "layer.input_gate"))
    y = modules.linear(modules.once(gate * own), "layer.input_out")
    return modules.norm(y, "layer.input_output_norm")


def _dense(modules: Modules, x: Value, norm: str | None) -> Value:
    then, activate = modules.products.then, partial(_activated, modules.config.activation)
    if modules.config.gated:
        x = then(lambda gate, up: activate(gate) * up, *modules.gate_and_up(x, "layer", norm))
    else:
        x = then(activate, modules.linear(x, "layer.up", norm))
    return modules.linear(x, "layer.down", headroom=HEADROOM)


def _sparse(modules: Modules, experts: Experts, x: Value, routed: Value) -> Value:
    chosen, width = experts.chosen, experts.intermediate
    scales = {"scales": "layer.experts_scale.weight"} if experts.scaled else {}
    shares = modules.call(Route(experts), modules.linear(routed, "layer.router"), chosen, scales)
    both = modules.in_kernel(x, "layer.experts_gate_up", experts=experts)
    gate, up = both.reshape(-1, 2 * width).split(1, 2 * width, 2)
    if limit := experts.limit:
        most, least = (x.graph.constant(bound, x.dtype) for bound in (limit, -limit))
        gate, up = gate.op("Min", most), up.op("Min", most).op("Max", least) + 1
    x = (_activated(modules.config.activation, gate) * up).reshape(-1, chosen * width)
    y = modules.in_kernel(x, "layer.experts_down", HEADROOM, experts, shares)
    return total(y.split(1, chosen * modules.config.hidden, chosen))


def _activated(activation: Activation, x: Value) -> Value:
    match activation:
        case "gelu":
            return x.op("Gelu")
        case "gelu_tanh":
            return x.op("Gelu", approximate="tanh")
        case "quick_gelu":
            return x * (x * 1.702).op("Sigmoid")
        case "relu":
            return x.op("Relu")
        case "silu":
            return x * x.op("Sigmoid")

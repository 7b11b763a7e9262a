"""A layer's MLP: dense, or a mixture of experts (MoE)."""

from functools import partial

from trtgen.graph.builder import FLOAT32, Value
from trtgen.graph.calls import Route
from trtgen.graph.matmuls import add_all
from trtgen.graph.modules import Modules
from trtgen.models.config import Activation, Experts

# A model's largest activations come out of the down projection. It is computed this many times
# smaller, so that its result does not overflow FP16.
HEADROOM = 16


def mlp(modules: Modules, x: Value, norm: str | None) -> Value:
    """Apply the norm with the name `norm`, if there is one, and then the layer's MLP."""
    config = modules.config
    experts = config.experts
    if not (config.sparse and experts):
        return _dense_mlp(modules, x, norm)
    if experts.own_norms:
        return _moe_with_own_norms(modules, experts, x, norm)
    if norm:
        x = modules.norm(x, norm, materialize=True)
    # The router reads the rounded input too, so its plan also writes the experts' input. No plan
    # then stands between the routing kernel and the first MoE matmul.
    rounded = x.cast(modules.dtype).cast(FLOAT32)
    routed = _routed_experts(modules, experts, rounded, router_input=rounded)
    if not config.intermediate:
        return routed
    shared = _dense_mlp(modules, rounded, norm=None)
    if experts.shared_gate:
        # If this read `rounded` as well, a GEMV would store `rounded` again for each output.
        gate = (x * modules.vectors["layer.shared_gate.weight"]).sum(1).expand(1)
        shared *= gate.op("Sigmoid")
    return routed + shared


def per_layer_input(modules: Modules, x: Value, token_ids: Value, embedded: Value) -> Value:
    """Compute what Gemma 4's per-layer embedding adds to a layer's output `x`."""
    config = modules.config
    projected = modules.linear(embedded, "layer.input_projection") * config.hidden**-0.5
    embedding = modules.matrices["layer.input_embedding"].lookup(token_ids)
    embedding *= config.layer_input**0.5
    embedding = (embedding + modules.norm(projected, "layer.input_norm")) * 2**-0.5
    gate = activate(config.activation, modules.linear(x, "layer.input_gate"))
    y = modules.linear(modules.materialize(gate * embedding), "layer.input_out")
    return modules.norm(y, "layer.input_output_norm")


def _dense_mlp(modules: Modules, x: Value, norm: str | None) -> Value:
    activation = partial(activate, modules.config.activation)
    if modules.config.gated:
        gate, up = modules.gate_and_up(x, "layer", norm)
        x = modules.matmul.epilogue(lambda gate, up: activation(gate) * up, gate, up)
    else:
        x = modules.matmul.epilogue(activation, modules.linear(x, "layer.up", norm))
    return modules.linear(x, "layer.down", headroom=HEADROOM)


def _moe_with_own_norms(modules: Modules, experts: Experts, x: Value, norm: str | None) -> Value:
    """Lower Gemma 4's MoE, in which router, routed experts and shared expert each have norms."""
    router_input = modules.norm(x, "layer.router_norm") * modules.config.hidden**-0.5
    experts_input = modules.norm(x, "layer.experts_norm")
    routed = _routed_experts(modules, experts, experts_input, modules.materialize(router_input))
    shared = modules.norm(_dense_mlp(modules, x, norm), "layer.shared_output_norm")
    return modules.norm(routed, "layer.experts_output_norm") + shared


def _routed_experts(modules: Modules, experts: Experts, x: Value, router_input: Value) -> Value:
    """Send each token through its top-k experts, and sum their outputs by routing weight."""
    top_k = experts.chosen
    width = experts.intermediate
    logits = modules.linear(router_input, "layer.router")
    scales = {"scales": "layer.experts_scale.weight"} if experts.scaled else {}
    routing_weights = modules.call_kernel(Route(experts), logits, width=top_k, tensors=scales)

    gate_up = modules.kernel_linear(x, "layer.experts_gate_up", experts=experts)
    gate, up = gate_up.reshape(-1, 2 * width).split(1, 2 * width, 2)
    if experts.limit:
        upper = x.graph.constant(experts.limit, x.dtype)
        lower = x.graph.constant(-experts.limit, x.dtype)
        gate = gate.op("Min", upper)
        up = up.op("Min", upper).op("Max", lower) + 1
    x = (activate(modules.config.activation, gate) * up).reshape(-1, top_k * width)
    y = modules.kernel_linear(
        x, "layer.experts_down", headroom=HEADROOM, experts=experts, routing_weights=routing_weights
    )
    return add_all(y.split(1, top_k * modules.config.hidden, top_k))


def activate(activation: Activation, x: Value) -> Value:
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

"""Lowering the linear layers of a step in which some tokens have a LoRA adapter.

What an adapter adds to a matmul, `B @ (A @ x)`, depends only on the matmul's input. So our kernels
compute this delta first, and TensorRT adds it in the matmul's epilogue. The matmul keeps its fused
activation or residual addition, and the plans are the same for all adapters and ranks.
"""

from dataclasses import dataclass, field, replace
from operator import add

from trtgen.graph.adapter_pool import AdaptedMatrix
from trtgen.graph.builder import FLOAT32, Value
from trtgen.graph.calls import Lora
from trtgen.graph.modules import Modules


@dataclass(frozen=True)
class LoraModules(Modules):
    # The keys are names such as "layer.qkv".
    adapted: dict[str, AdaptedMatrix] = field(default_factory=dict)

    def linear(self, x: Value, module: str, norm: str | None = None, headroom: int = 1) -> Value:
        if module not in self.adapted:
            return super().linear(x, module, norm, headroom)
        # A GEMV's input needs no kernel of its own if it is the residual or an activation.
        is_activation = headroom != 1 and self.uses_gemv and not self._needs_kernel(module)
        if is_activation or (norm and self._both_fuse_norm(module)):
            delta = self._delta(x, module, norm)
            return self.matmul.epilogue(add, super().linear(x, module, norm, headroom), delta)

        if norm:
            x = self.norm(x, norm)
        if headroom != 1:
            x *= 1 / headroom
        x, delta = self._rounded_with_delta(x, module)
        without_bias = replace(self, vectors={}, adapted={})
        y = self.matmul.epilogue(add, without_bias.linear(x, module), delta)
        return self._add_bias(y if headroom == 1 else y * headroom, module)

    def gate_and_up(self, x: Value, layer: str, norm: str | None) -> list[Value]:
        module = f"{layer}.gate_up"
        if norm and self._both_fuse_norm(f"{layer}.gate") and self._both_fuse_norm(f"{layer}.up"):
            delta = self._delta(x, module, norm)
        else:
            x, delta = self._rounded_with_delta(self.norm(x, norm) if norm else x, module)
            norm = None
        results = super().gate_and_up(x, layer, norm)
        deltas = delta.split(1, self.adapted[module].out_features, 2)
        return [self.matmul.epilogue(add, *pair) for pair in zip(results, deltas, strict=True)]

    def _both_fuse_norm(self, module: str) -> bool:
        """Tell whether the module's GEMV and our kernel can each apply the norm before them."""
        is_rms_with_gain = self.config.norm == "rms" and self.config.norm_gain != "none"
        return is_rms_with_gain and self._fuses_norm(module)

    def _rounded_with_delta(self, x: Value, module: str) -> tuple[Value, Value]:
        """Round `x` to the engine's dtype. Return the matmul's input, and the delta.

        Both read the same rounded values, so only these pass from one plan to the next.
        """
        rounded = x.cast(self.dtype)
        delta = self._delta(rounded, module)
        return x if _is_upcast_input(x) else rounded.cast(FLOAT32), delta

    def _delta(self, x: Value, module: str, norm: str | None = None) -> Value:
        matrix = self.adapted[module]
        tensors = {"a": f"{module}.lora_a", "b": f"{module}.lora_b", "tiles": "adapter_tiles"}
        if norm:
            tensors["gain"] = f"{norm}.weight"
        operation = Lora(
            in_features=matrix.in_features,
            segments=matrix.segments,
            dtype=x.dtype,
            norm_epsilon=self.config.norm_epsilon,
            gain_offset=1 if self.config.norm_gain == "one_plus_weight" else 0,
        )
        return self.call_kernel(operation, x, matrix.out_features, tensors)


def _is_upcast_input(x: Value) -> bool:
    """Tell whether `x` is a graph input that was cast to FP32, and so is rounded already."""
    graph = x.graph.model.graph
    inputs = {tensor.name for tensor in graph.input}
    casts = (node for node in graph.node if node.op_type == "Cast" and node.input[0] in inputs)
    return any(node.output[0] == x.name for node in casts)

"""ONNX Runtime with its fused operators, a cache that is written in place and a CUDA graph.

Weights and cache are bound once. A step also picks the token and feeds it back.
"""

import time
from functools import cached_property

import numpy as np
import onnx
import onnxruntime
import torch

from trtgen.graph.builder import Graph, Value
from trtgen.models.spec import Spec

from harness.machine import restore_fast_launches
from harness.steps import FED, STEPS, Case, Outcome, Setup
from peers.torch_weights import Weights, WeightsOnDevice

CONTRIB = "com.microsoft"
NEXT = ".next"  # ends the name of an output that shares its input's memory


def numpy_type(tensor: torch.Tensor) -> np.dtype:
    return np.dtype(str(tensor.dtype).removeprefix("torch."))


def step_graph(spec: Spec, tensors: Weights) -> onnx.ModelProto:
    graph, (batch, count) = Graph("step"), tensors["tokens"].shape
    graph.model.opset_import[0].version = 21  # every operator here has a CUDA kernel for it
    graph.model.opset_import.add(version=1, domain=CONTRIB)
    w = {n: graph.input(n, numpy_type(t), t.shape) for n, t in tensors.items() if n != "logits"}
    nodes, absent = graph.model.graph.node, Value(graph, "", np.dtype(bool))

    def fused(kind: str, x: Value, *rest: Value, more: tuple[str, ...] = (), **settings) -> Value:
        y = x.op(kind, *rest, **settings)
        nodes[-1].domain = CONTRIB
        nodes[-1].output.extend(more)
        return y

    def add_and_norm(x: Value, change: Value, module: str) -> tuple[Value, Value]:
        kind = "SkipSimplified" if spec.norm == "rms" else "Skip"
        affine = (w[name] for name in (f"{module}.weight", f"{module}.bias") if name in w)
        more, epsilon = ("", "", f"{module}.sum"), spec.norm_epsilon
        y = fused(f"{kind}LayerNormalization", x, change, *affine, more=more, epsilon=epsilon)
        return Value(graph, more[-1], x.dtype), y

    def linear(x: Value, module: str) -> Value:
        y = fused("FusedMatMul", x, w[f"{module}.weight"], transB=1)
        return y + w[f"{module}.bias"] if f"{module}.bias" in w else y

    x = w["embedding.weight"].take(w["tokens"])
    positions = w["last"].expand(1) + graph.constant(np.arange(1 - count, 1), np.int32)
    change = x * 0 if spec.rope else w["position_embedding.weight"].take(positions)
    total = graph.constant(count if count > 1 else tensors["0.keys"].shape[2], np.int32)
    rope = [w["cos"], w["sin"]] if spec.rope else []
    heads = {"num_heads": spec.heads, "kv_num_heads": spec.kv_heads, "do_rotary": len(rope) // 2}
    for n in range(spec.layers):
        x, y = add_and_norm(x, change, f"{n}.attention_norm")
        cache = w[f"{n}.keys"], w[f"{n}.values"]
        inputs = linear(y, f"{n}.qkv"), absent, absent, *cache, w["last"], total, *rope
        y = fused("GroupQueryAttention", *inputs, more=tuple(c.name + NEXT for c in cache), **heads)
        for plane in cache:
            graph.output(Value(graph, plane.name + NEXT, x.dtype), tensors[plane.name].shape)
        x, y = add_and_norm(x, linear(y, f"{n}.out"), f"{n}.mlp_norm")
        if spec.gated:
            gate, up = linear(y, f"{n}.gate"), linear(y, f"{n}.up")
            change = linear(fused("QuickGelu", gate, alpha=1.0) * up, f"{n}.down")  # it is SiLU
        else:
            change = linear(fused("FastGelu", linear(y, f"{n}.up")), f"{n}.down")
    if count == 1:
        logits = linear(add_and_norm(x, change, "final_norm")[1], "head")
        logits = logits.op(
            "Slice", *(graph.constant([n]) for n in (0, spec.vocabulary, 2)), name="logits"
        )
        tokens = logits.op("ArgMax", axis=2, keepdims=0, name="tokens" + NEXT, dtype=np.int64)
        one = tokens.reshape(batch).cast(np.int32) * 0 + 1  # so that it is added last
        graph.output(logits, tensors["logits"].shape)
        graph.output(tokens, [batch, 1])
        graph.output(w["last"].op("Add", one, name="last" + NEXT), [batch])
    return graph.model


class OnnxRuntime(WeightsOnDevice):
    def __init__(self, setup: Setup) -> None:
        self.setup, self.provider = setup, f"{setup.model.device.upper()}ExecutionProvider"
        if self.provider not in onnxruntime.get_available_providers():
            raise RuntimeError("It needs the package onnxruntime-gpu in place of onnxruntime.")
        super().__init__(setup)

    @cached_property
    def weights(self) -> Weights:
        weights = dict(self.outer)
        for n in range(self.spec.layers):
            layer = self.layer_weights(n)
            if self.spec.gated:
                layer["gate.weight"], layer["up.weight"] = layer.pop("gate_up.weight").chunk(2)
            weights |= {f"{n}.{name}": tensor for name, tensor in layer.items()}
        for name, table in self.tables.items():
            weights[name] = table.chunk(2, 1)[1].to(**self.place).contiguous()
        return weights

    def bound(self, tensors: Weights, cuda_graph: bool):
        """A function that runs the step on these tensors, and waits for it."""
        model, options = step_graph(self.spec, tensors), onnxruntime.SessionOptions()
        options.log_severity_level = 3
        settings = (
            {"enable_cuda_graph": int(cuda_graph)} if self.setup.model.device == "cuda" else {}
        )
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, [(self.provider, settings)], enable_fallback=0
        )
        binding = session.io_binding()
        for listed, bind in (
            (model.graph.input, binding.bind_input),
            (model.graph.output, binding.bind_output),
        ):
            for name in (each.name for each in listed):
                t = tensors[name.removesuffix(NEXT)]
                bind(
                    name,
                    self.setup.model.device,
                    0,
                    numpy_type(t).type,
                    tuple(t.shape),
                    t.data_ptr(),
                )
        tensors["last"].cpu()  # waits for torch's stream
        return lambda: session.run_with_iobinding(binding)

    def run(self, case: Case) -> Outcome:
        device, length, caches = self.setup.model.device, len(case.prompt), {}
        for n in range(self.spec.layers):
            planes = self.cache(case.batch, self.setup.window(case))
            caches[f"{n}.keys"], caches[f"{n}.values"] = planes
        tokens = torch.tensor([case.prompt], device=device)
        last = torch.full([case.batch], length - 1, dtype=torch.int32, device=device)
        first_rows = {name: tensor[:1] for name, tensor in (caches | {"last": last}).items()}
        self.bound(self.weights | first_rows | {"tokens": tokens}, cuda_graph=False)()
        for plane in caches.values():
            plane[1:] = plane[:1]

        tokens = tokens.new_zeros(case.batch, 1)
        logits = torch.zeros(case.batch, 1, self.spec.vocabulary, **self.place)
        state = {"tokens": tokens, "last": last, "logits": logits}
        step = self.bound(self.weights | caches | state, cuda_graph=True)

        def timings(count: int = STEPS) -> list[float]:
            tokens.fill_(FED)
            last.fill_(length).cpu()
            started = time.perf_counter()
            for _ in range(count):
                step()
            return [(time.perf_counter() - started) / count]

        timings(3)  # the graph is captured in these
        restore_fast_launches(device)
        timings(1)
        steps = self.setup.repeat(timings)
        timings(1)
        return Outcome(steps, logits[-1, 0].float().log_softmax(0).cpu().numpy())

"""The loop that people write by hand, after the one in NVIDIA/TensorRT issue 3085.

Its engine takes one stacked past tensor and returns a longer one. For each token the loop makes new
host tensors, copies them over, sets new shapes, executes synchronously and samples in torch.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx.helper import np_dtype_to_tensor_dtype

from trtgen.engine import tensorrt
from trtgen.graph.builder import DTYPES, FLOAT32, Graph, Value
from trtgen.models.checkpoint import Checkpoint

Tensors = dict[str, torch.Tensor]


def export(checkpoint: Checkpoint, dtype: np.dtype, path: Path) -> None:
    """The usual graph of a GPT-2 or GPTBigCode model: constant weights and a growing cache."""
    spec, graph = checkpoint.spec, Graph("by-hand")
    if spec.rope_frequencies is not None or spec.activation != "gelu_tanh":
        raise ValueError("The hand-written loop runs GPT-2 and GPTBigCode models only.")
    heads, kv_heads, dim = spec.heads, spec.kv_heads, spec.head_dim

    def weight(name: str, kind: np.dtype = dtype) -> Value:
        array, initializers = (
            np.ascontiguousarray(checkpoint.read(name), kind),
            graph.model.graph.initializer,
        )
        tensor = initializers.add(name=f"weight{len(initializers)}", dims=array.shape)
        tensor.data_type, tensor.data_location = np_dtype_to_tensor_dtype(kind), tensor.EXTERNAL
        tensor.external_data.add(key="location", value=tensor.name)  # ONNX itself ends at 2 GB
        array.tofile(path.with_name(tensor.name))
        return Value(graph, tensor.name, kind)

    def linear(x: Value, module: str) -> Value:
        return x.op("Gemm", weight(f"{module}.weight"), weight(f"{module}.bias"), transB=1)

    def norm(x: Value, module: str) -> Value:
        affine = weight(f"{module}.weight", FLOAT32), weight(f"{module}.bias", FLOAT32)
        return (
            x.cast(FLOAT32).op("LayerNormalization", *affine, epsilon=spec.norm_epsilon).cast(dtype)
        )

    x = weight("embedding.weight").take(graph.input("input_ids", np.int64, ["new"]))
    x += weight("position_embedding.weight").take(graph.input("position_ids", np.int64, ["new"]))
    mask = graph.input("attention_mask", dtype, ["new", "total"])
    past = graph.input("past", dtype, [2 * spec.layers, kv_heads, "old", dim])
    present = []
    for index in range(spec.layers):
        layer = f"layers.{index}"
        qkv = linear(norm(x, f"{layer}.attention_norm"), f"{layer}.qkv")
        qkv = qkv.reshape(1, -1, heads + 2 * kv_heads, dim).transpose(0, 2, 1, 3)
        for part in (0, 1):
            new = qkv.slice(1, heads + part * kv_heads, heads + (part + 1) * kv_heads)
            present.append(past.slice(0, 2 * index + part, 2 * index + part + 1).concat(2, new))
        keys, values = present[-2:]
        queries = qkv.slice(1, 0, heads) * spec.attention_scales[index]
        scores = queries.op("MatMul", keys.transpose(0, 1, 3, 2)) + mask
        mixed = scores.op("Softmax", axis=-1).op("MatMul", values).transpose(0, 2, 1, 3)
        x += linear(mixed.reshape(-1, heads * dim), f"{layer}.out")
        up = linear(norm(x, f"{layer}.mlp_norm"), f"{layer}.up")
        x += linear(up.op("Gelu", approximate="tanh"), f"{layer}.down")
    head = weight("embedding.weight" if spec.tied else "head.weight")
    logits = norm(x.slice(0, -1, 2**30), "final_norm").op("Gemm", head, transB=1, name="logits")
    graph.output(logits, [1, spec.vocabulary])
    stacked = present[0].op("Concat", *present[1:], name="present", axis=0)
    graph.output(stacked, [2 * spec.layers, kv_heads, "total", dim])
    onnx.save(graph.model, path)


def build_engine(path: Path, past: tuple[int, ...], prompt: int, total: int) -> object:
    """One profile for the prompt and one for single tokens, as that is the fastest."""
    trt = tensorrt.library()
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, config = trt.OnnxParser(network, logger), builder.create_builder_config()
    if not parser.parse_from_file(str(path)):
        raise RuntimeError(parser.get_error(0).desc())
    for new, olds in (prompt, [1, 1, 1]), (1, [1, (prompt + total) // 2, total]):
        profile = builder.create_optimization_profile()
        for name in ("input_ids", "position_ids"):
            profile.set_shape(name, *[(new,)] * 3)
        profile.set_shape("attention_mask", *((new, old + new) for old in olds))
        profile.set_shape("past", *((*past[:2], old, past[3]) for old in olds))
        config.add_optimization_profile(profile)
    if (plan := builder.build_serialized_network(network, config)) is None:
        raise RuntimeError("TensorRT could not build the engine.")
    return plan


class OnTensorRT:
    def __init__(self, plan: object) -> None:
        trt = tensorrt.library()
        self.runtime = trt.Runtime(trt.Logger(trt.Logger.ERROR))
        self.engine = engine = self.runtime.deserialize_cuda_engine(plan)
        self.settings = []
        if tensorrt.is_rtx():  # spare the loop the compiling that each new length would start
            self.settings = [config := engine.create_runtime_config()]
            never = trt.DynamicShapesKernelSpecializationStrategy.NONE
            config.dynamic_shapes_kernel_specialization_strategy = never
        self.stream = torch.cuda.Stream()
        self.contexts = [engine.create_execution_context(*self.settings) for _ in range(2)]
        self.contexts[1].set_optimization_profile_async(1, self.stream.cuda_stream)
        self.stream.synchronize()

    def __call__(self, inputs: Tensors, outputs: Tensors) -> float:
        context = self.contexts[inputs["past"].shape[2] > 1]
        on_gpu = {name: tensor.cuda() for name, tensor in (inputs | outputs).items()}
        for name, tensor in on_gpu.items():
            if name in inputs:
                context.set_input_shape(name, tuple(tensor.shape))
            context.set_tensor_address(name, tensor.data_ptr())
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record(self.stream)
        if not context.execute_async_v3(self.stream.cuda_stream):
            raise RuntimeError("TensorRT could not run the engine.")
        end.record(self.stream)
        self.stream.synchronize()
        for name, tensor in outputs.items():
            tensor.copy_(on_gpu[name])
        return start.elapsed_time(end) / 1e3


class OnOnnxRuntime:
    """Stands in for TensorRT on a machine without a GPU."""

    def __init__(self, path: Path) -> None:
        import onnxruntime

        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def __call__(self, inputs: Tensors, outputs: Tensors) -> None:
        results = self.session.run(list(outputs), {name: x.numpy() for name, x in inputs.items()})
        for tensor, result in zip(outputs.values(), results, strict=True):
            tensor.copy_(torch.from_numpy(result))


class ByHand:
    def __init__(self, source: str, dtype: str, device: str, prompt: int, total: int) -> None:
        checkpoint = Checkpoint(source)
        self.spec, self.dtype = checkpoint.spec, getattr(torch, dtype)
        self.first_past = 2 * self.spec.layers, self.spec.kv_heads, 1, self.spec.head_dim
        with tempfile.TemporaryDirectory() as folder:
            export(checkpoint, DTYPES[dtype], path := Path(folder, "model.onnx"))
            if device == "cpu":
                self.execute = OnOnnxRuntime(path)
            else:
                self.execute = OnTensorRT(build_engine(path, self.first_past, prompt, total))

    def generate(self, prompt: list[int], count: int, deliver: Callable[..., None]) -> None:
        past = torch.zeros(self.first_past, dtype=self.dtype)  # one column that is always masked
        tokens = prompt
        for _ in range(count):
            old, new = past.shape[2], len(tokens)
            mask = torch.full((new, old + new), -1e4, dtype=self.dtype).triu(old + 1)
            mask[:, 0] = -1e4
            inputs = {
                "input_ids": torch.tensor(tokens),
                "position_ids": torch.arange(old - 1, old - 1 + new),
                "attention_mask": mask,
                "past": past,
            }
            past = torch.zeros((*past.shape[:2], old + new, past.shape[3]), dtype=self.dtype)
            logits = torch.zeros((1, self.spec.vocabulary), dtype=self.dtype)
            seconds = self.execute(inputs, {"logits": logits, "present": past})
            tokens = [int(logits.float().softmax(-1).argmax())]
            deliver(tokens[0], seconds)

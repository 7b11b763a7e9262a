"""The loop that people write by hand, after the one in NVIDIA/TensorRT issue 3085.

Its engine takes one stacked past tensor and returns a longer one. For each token the loop makes new
host tensors, copies them over, sets new shapes, executes synchronously and samples in torch.
"""

from collections.abc import Callable
from pathlib import Path

import torch

from trtgen.backends import tensorrt
from trtgen.models.config import ModelConfig

from peers.usual_export import PAST, past_shape

Tensors = dict[str, torch.Tensor]


class OnTensorRT:
    def __init__(self, path: Path) -> None:
        trt = tensorrt.library()
        self.runtime = trt.Runtime(trt.Logger(trt.Logger.ERROR))
        self.engine = engine = self.runtime.deserialize_cuda_engine(path.read_bytes())
        self.settings = []
        if tensorrt.is_rtx():  # spare the loop the compiling that each new length would start
            self.settings = [config := engine.create_runtime_config()]
            never = trt.DynamicShapesKernelSpecializationStrategy.NONE
            config.dynamic_shapes_kernel_specialization_strategy = never
        self.stream = torch.cuda.Stream()
        self.nothing = torch.empty(1, device="cuda")  # TensorRT wants an address for an empty past
        self.contexts = [engine.create_execution_context(*self.settings) for _ in range(2)]
        self.contexts[1].set_optimization_profile_async(1, self.stream.cuda_stream)
        self.stream.synchronize()

    def __call__(self, inputs: Tensors, outputs: Tensors) -> float:
        context = self.contexts[inputs["input_ids"].shape[1] == 1]
        on_gpu = {name: tensor.cuda() for name, tensor in (inputs | outputs).items()}
        for name, tensor in on_gpu.items():
            if name in inputs:
                context.set_input_shape(name, tuple(tensor.shape))
            context.set_tensor_address(name, tensor.data_ptr() or self.nothing.data_ptr())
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
    def __init__(self, path: Path, config: ModelConfig, dtype: str, reported: bool) -> None:
        self.config, self.dtype = config, getattr(torch, dtype)
        self.reported = reported
        self.execute = OnOnnxRuntime(path) if path.suffix == ".onnx" else OnTensorRT(path)

    def stream(self, prompt: list[int], count: int, deliver: Callable[..., None]) -> None:
        config, reported, (past_name, present_name) = (
            self.config,
            self.reported,
            PAST[self.reported],
        )
        masked = 0 if reported else 1  # the usual past starts with a column that is always masked
        old, tokens = masked, prompt
        past = torch.zeros(past_shape(config, old, 1, reported), dtype=self.dtype)
        for _ in range(count):
            new = len(tokens)
            mask = (torch.arange(new if reported else old + new) >= masked).long()
            inputs = {
                "input_ids": torch.tensor([tokens]),
                "position_ids": torch.arange(old - masked, old - masked + new)[None],
                "attention_mask": mask[None],
                past_name: past,
            }
            past = torch.zeros(past_shape(config, old := old + new, 1, reported), dtype=self.dtype)
            logits = torch.zeros((1, new, config.vocabulary), dtype=self.dtype)
            seconds = self.execute(inputs, {"logits": logits, present_name: past})
            tokens = [int(logits[0, -1].float().softmax(-1).argmax())]
            deliver(tokens[0], seconds)

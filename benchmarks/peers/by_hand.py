"""The loop that people write by hand, after the one in NVIDIA/TensorRT issue 3085.

Its engine takes one stacked past tensor and returns a longer one. For each token the loop makes new
host tensors, copies them over, sets new shapes, executes synchronously and samples in torch.
"""

from collections.abc import Callable
from pathlib import Path

import torch

from trtgen.backends import tensorrt
from trtgen.models.config import ModelConfig

from peers.usual_export import cache_names, past_shape

Tensors = dict[str, torch.Tensor]


class OnTensorRT:
    def __init__(self, path: Path) -> None:
        trt = tensorrt.library()
        self._runtime = trt.Runtime(trt.Logger(trt.Logger.ERROR))
        self._engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
        self._context_arguments = []
        if tensorrt.is_rtx():  # Spare the loop the compiling that each new length would start.
            config = self._engine.create_runtime_config()
            never = trt.DynamicShapesKernelSpecializationStrategy.NONE
            config.dynamic_shapes_kernel_specialization_strategy = never
            self._context_arguments.append(config)
        self._stream = torch.cuda.Stream()
        self._placeholder = torch.empty(1, device="cuda")  # An empty past needs an address too.
        self._prompt_context = self._engine.create_execution_context(*self._context_arguments)
        self._decode_context = self._engine.create_execution_context(*self._context_arguments)
        self._decode_context.set_optimization_profile_async(1, self._stream.cuda_stream)
        self._stream.synchronize()

    def __call__(self, inputs: Tensors, outputs: Tensors) -> float:
        """Fill the outputs, and return the GPU's seconds."""
        is_decoding = inputs["input_ids"].shape[1] == 1
        context = self._decode_context if is_decoding else self._prompt_context
        on_gpu = {name: tensor.cuda() for name, tensor in (inputs | outputs).items()}
        for name, tensor in on_gpu.items():
            if name in inputs:
                context.set_input_shape(name, tuple(tensor.shape))
            context.set_tensor_address(name, tensor.data_ptr() or self._placeholder.data_ptr())
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        start.record(self._stream)
        if not context.execute_async_v3(self._stream.cuda_stream):
            raise RuntimeError("TensorRT could not run the engine.")
        end.record(self._stream)
        self._stream.synchronize()
        for name, tensor in outputs.items():
            tensor.copy_(on_gpu[name])
        return start.elapsed_time(end) / 1e3


class OnOnnxRuntime:
    """Stands in for TensorRT on a machine without a GPU."""

    def __init__(self, path: Path) -> None:
        import onnxruntime

        self._session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def __call__(self, inputs: Tensors, outputs: Tensors) -> None:
        arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
        results = self._session.run(list(outputs), arrays)
        for tensor, result in zip(outputs.values(), results, strict=True):
            tensor.copy_(torch.from_numpy(result))


class ByHand:
    def __init__(self, path: Path, config: ModelConfig, dtype: str, reported: bool) -> None:
        self._config = config
        self._dtype = getattr(torch, dtype)
        self._reported = reported
        self._execute = OnOnnxRuntime(path) if path.suffix == ".onnx" else OnTensorRT(path)

    def stream(self, prompt: list[int], length: int, on_token: Callable[..., None]) -> None:
        past_name, present_name = cache_names(self._reported)
        # The usual past cannot be empty, so it starts with one position that is always masked.
        num_masked = 0 if self._reported else 1
        num_past = num_masked
        past = self._new_cache(num_past)
        tokens = prompt
        for _ in range(length):
            num_new = len(tokens)
            first_position = num_past - num_masked
            mask_length = num_new if self._reported else num_past + num_new
            inputs = {
                "input_ids": torch.tensor([tokens]),
                "position_ids": torch.arange(first_position, first_position + num_new)[None],
                "attention_mask": (torch.arange(mask_length) >= num_masked).long()[None],
                past_name: past,
            }
            num_past += num_new
            past = self._new_cache(num_past)
            logits = torch.zeros((1, num_new, self._config.vocabulary), dtype=self._dtype)
            gpu_seconds = self._execute(inputs, {"logits": logits, present_name: past})
            token = int(logits[0, -1].float().softmax(-1).argmax())
            on_token(token, gpu_seconds)
            tokens = [token]

    def _new_cache(self, num_positions: int) -> torch.Tensor:
        shape = past_shape(self._config, num_positions, reported=self._reported)
        return torch.zeros(shape, dtype=self._dtype)

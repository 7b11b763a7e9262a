"""Running a graph on the CPU with ONNX Runtime, on arrays that the caller owns."""

import os
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray

from trtgen.errors import TrtgenError
from trtgen.graph.inputs import UPDATED

# Else importing ONNX Runtime starts an uploader, and writes a device id under the home folder.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class Session:
    def __init__(self, graph: onnx.ModelProto, once: bool = False) -> None:
        """A session that runs `once` has working memory of its own, which is freed with it."""
        onnxruntime = _library()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        # Run the nodes as written. Else all weights are widened to FP32 before the first is used.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.add_session_config_entry("session.use_env_allocators", "0" if once else "1")
        options.enable_cpu_mem_arena = not once
        options.enable_mem_pattern = False
        # Each shape has a session, and the idle ones must not compete with the one that runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(
            graph.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        self._graph = graph.graph
        self._binding = self._session.io_binding()
        self._arrays: Mapping[str, NDArray[Any]] = {}

    def bind(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Bind every input and output to the start of the array of its name."""
        self._arrays = arrays  # they must outlive the binding
        for tensors, bind in (
            (self._graph.input, self._binding.bind_input),
            (self._graph.output, self._binding.bind_output),
        ):
            for tensor in tensors:
                kind = tensor.type.tensor_type
                shape = [dim.dim_value for dim in kind.shape.dim]
                address = arrays[tensor.name.removesuffix(UPDATED)].ctypes.data
                bind(tensor.name, "cpu", 0, kind.elem_type, shape, address)

    def run(self) -> None:
        self._session.run_with_iobinding(self._binding)


def open_file(path: Path) -> Callable[[dict[str, NDArray[Any]]], dict[str, NDArray[Any]]]:
    """A user's graph, as a function from its inputs to its outputs."""

    def attempt(action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:  # its exceptions share no narrower class
            raise TrtgenError(f"ONNX Runtime cannot run {path}: {error}") from error

    options = _library().SessionOptions()
    options.log_severity_level = 4  # errors come as exceptions too
    session = attempt(_library().InferenceSession, path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, attempt(session.run, names, inputs), strict=True))


@cache
def _library() -> Any:
    """ONNX Runtime, with one memory arena for all sessions. Else each keeps its own peak."""
    import onnxruntime as ort  # only builds and the CPU executor pay for this import

    memory = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"arena_extend_strategy": 1}))
    return ort

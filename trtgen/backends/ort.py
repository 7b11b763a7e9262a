"""Running a graph on the CPU with ONNX Runtime, on arrays that the caller owns."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray

from trtgen import host
from trtgen.errors import TrtgenError

# Else importing ONNX Runtime starts an uploader, and writes a device id under the home folder.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class Session:
    def __init__(self, graph: onnx.ModelProto) -> None:
        onnxruntime = _library()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        # Run the nodes as written. Else all weights are widened to FP32 before the first is used.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_pattern = False
        options.intra_op_num_threads = host.threads()
        # Each piece has a session, and the idle ones must not compete with the one that runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(
            graph.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        self._inputs, self._outputs = list(graph.graph.input), list(graph.graph.output)

    def bind(self, address_of: Callable[[str], int], tokens: int) -> Callable[[], None]:
        """A function that runs the graph in that memory. A dynamic axis is `tokens` long."""
        binding = self._session.io_binding()
        for tensors, bind in (
            (self._inputs, binding.bind_input),
            (self._outputs, binding.bind_output),
        ):
            for tensor in tensors:
                kind = tensor.type.tensor_type
                shape = [dim.dim_value or tokens for dim in kind.shape.dim]
                bind(tensor.name, "cpu", 0, kind.elem_type, shape, address_of(tensor.name))
        return partial(self._session.run_with_iobinding, binding)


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


def _library() -> Any:
    import onnxruntime  # only builds and the CPU executor pay for this import

    return onnxruntime

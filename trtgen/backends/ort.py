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

# Without this, importing ONNX Runtime starts an uploader and stores a device id.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

Arrays = dict[str, NDArray[Any]]


class Session:
    """One of trtgen's own subgraphs, ready to run."""

    def __init__(self, graph: onnx.ModelProto) -> None:
        onnxruntime = _library()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        # Run the nodes as written. Optimized, they would widen all weights to FP32 at the start.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_pattern = False
        options.intra_op_num_threads = host.threads()
        # Each subgraph has a session. The idle ones must not compete with the one that runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(
            graph.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        self._inputs = list(graph.graph.input)
        self._outputs = list(graph.graph.output)

    def bind(self, address_of: Callable[[str], int], num_tokens: int) -> Callable[[], None]:
        """Return a function that runs the graph on the memory at those addresses.

        Each dynamic axis gets the length `num_tokens`.
        """

        def placed(tensor: onnx.ValueInfoProto) -> tuple[Any, ...]:
            kind = tensor.type.tensor_type
            shape = [dim.dim_value or num_tokens for dim in kind.shape.dim]
            return tensor.name, "cpu", 0, kind.elem_type, shape, address_of(tensor.name)

        binding = self._session.io_binding()
        for tensor in self._inputs:
            binding.bind_input(*placed(tensor))
        for tensor in self._outputs:
            binding.bind_output(*placed(tensor))
        return partial(self._session.run_with_iobinding, binding)


def open_file(path: Path) -> Callable[[Arrays], Arrays]:
    """Load a user's ONNX file, and return a function from its inputs to its outputs."""

    def attempt(action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:  # ONNX Runtime's exceptions share no narrower class.
            raise TrtgenError(f"ONNX Runtime cannot run {path}: {error}") from error

    options = _library().SessionOptions()
    options.log_severity_level = 4  # Errors need no log line, as they come as exceptions too.
    session = attempt(_library().InferenceSession, path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, attempt(session.run, names, inputs), strict=True))


def _library() -> Any:
    import onnxruntime  # Only builds and the CPU executor pay for this import.

    return onnxruntime

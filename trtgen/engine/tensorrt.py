"""The one module that imports TensorRT. It hides how TensorRT and TensorRT-RTX differ."""

import importlib
import importlib.util
import threading
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from trtgen.errors import TrtgenError
from trtgen.graph.inputs import UPDATED
from trtgen.reporting import log

FLAVOURS = ("tensorrt", "tensorrt_rtx")  # in order of preference
CURE = (
    "Run `trtgen doctor` to check the install against the GPU. If memory ran out, build with a "
    'lower max_context or max_batch. device="cpu" works without TensorRT.'
)

_errors = threading.local()  # TensorRT reports a failure as None or False and a line in its log


class Plan(NamedTuple):
    engine: bytes
    kernels: bytes = b""  # what TensorRT-RTX compiled for this GPU when it first loaded the plan


@cache
def library() -> Any:
    name = next((name for name in FLAVOURS if importlib.util.find_spec(name)), None)
    if name is None:
        raise TrtgenError("TensorRT is not installed. Run: pip install 'tensorrt-rtx>=1.6.1,<1.7'")
    try:
        trt = importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise TrtgenError(f"{name} is installed but does not load: {error}. {CURE}") from error
    if name == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < (10, 15):
        raise TrtgenError(
            f"TensorRT {trt.__version__} cannot update a cache in place. "
            "Run: pip install -U 'tensorrt>=10.15', or uninstall it to use TensorRT-RTX."
        )
    return trt


def is_rtx() -> bool:
    return bool(library().__name__ == "tensorrt_rtx")


def version() -> str:
    return f"{'TensorRT-RTX' if is_rtx() else 'TensorRT'} {library().__version__}"


def build_plan(graph: bytes) -> bytes:
    """Compile an ONNX graph. TensorRT-RTX needs no GPU for this."""
    trt = library()
    builder = _checked(trt.Builder(_logger()), "start")
    typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if typed is None else 1 << int(typed))
    parser = trt.OnnxParser(network, _logger())
    if not parser.parse(graph):
        _errors.lines = [parser.get_error(index).desc() for index in range(parser.num_errors)]
        _checked(False, "parse the graph")
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # TensorRT-RTX ignores this
    config.max_aux_streams = 0  # a step is one chain of kernels
    return bytes(_checked(builder.build_serialized_network(network, config), "build a plan"))


class Context:
    """A plan, loaded onto the current GPU."""

    def __init__(self, plan: Plan) -> None:
        trt = library()
        self._runtime = _checked(trt.Runtime(_logger()), "start")
        self._engine = _checked(self._runtime.deserialize_cuda_engine(plan.engine), "load a plan")
        self._config = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._kernels = None
        if is_rtx():
            config = self._engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(self._config)
            config.cuda_graph_strategy = trt.CudaGraphStrategy.DISABLED  # we capture our own
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            config.dynamic_shapes_kernel_specialization_strategy = eager
            self._config, self._kernels = config, config.create_runtime_cache()
            if plan.kernels:
                _checked(self._kernels.deserialize(plan.kernels), "reuse its compiled kernels")
            config.set_runtime_cache(self._kernels)
        self._context = _checked(self._engine.create_execution_context(self._config), "use the GPU")
        self.scratch_bytes: int = self._engine.device_memory_size_v2

    def bind(self, addresses: Mapping[str, int], scratch: int) -> None:
        self._context.set_device_memory(scratch, self.scratch_bytes)
        for name in self._engine:
            address = addresses[name.removesuffix(UPDATED)]
            _checked(self._context.set_tensor_address(name, address), f"bind {name}")

    def enqueue(self, stream: int) -> None:
        _checked(self._context.execute_async_v3(stream), "run a plan")

    def kernels(self) -> bytes:
        return b"" if self._kernels is None else bytes(self._kernels.serialize())

    def close(self) -> None:
        """Free TensorRT's objects, each before the ones that it was made from."""
        self._context = self._config = self._kernels = self._engine = self._runtime = None


def _checked(result: Any, action: str) -> Any:
    lines, _errors.lines = getattr(_errors, "lines", []), []
    if result is None or result is False:
        raise TrtgenError(f"{version()} could not {action}: {' '.join(lines)}\n{CURE}")
    return result


@cache
def _logger() -> Any:
    """TensorRT keeps one logger for the life of the process."""
    base = library().ILogger

    class Logger(base):  # type: ignore[misc, valid-type]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(base.ERROR):
                _errors.lines = [*getattr(_errors, "lines", []), message]
            if int(severity) <= int(base.WARNING):
                log.debug("TensorRT: %s", message)

    return Logger()

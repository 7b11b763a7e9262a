"""The one module that imports TensorRT. It hides how TensorRT and TensorRT-RTX differ."""

import hashlib
import importlib
import importlib.util
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trtgen.backends.tensors import DYNAMIC, Profile, Size, Tensor
from trtgen.errors import TrtgenError
from trtgen.reporting import log

FLAVOURS = ("tensorrt", "tensorrt_rtx")  # in order of preference
CURE = (
    "Run `trtgen doctor` to check the install against the GPU. If memory ran out, free some, "
    'or lower max_batch. device="cpu" works without TensorRT.'
)
DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}
DTYPES |= {name: name.lower() for name in ("INT8", "UINT8", "INT32", "INT64", "BOOL")}

PARSE = "parse the graph"
TF32 = "NVIDIA_TF32_OVERRIDE"

_loading = threading.RLock()
_errors = threading.local()  # TensorRT reports a failure as None or False and a line in its log
_kept_kernels: dict[tuple[int, bytes], Any] = {}  # by GPU and digest


class Rejected(TrtgenError):
    """TensorRT said no."""

    def __str__(self) -> str:
        return f"{self.args[0]}\n{CURE}"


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
            f"TensorRT {trt.__version__} is too old. "
            "Run: pip install -U 'tensorrt>=10.15', or uninstall it to use TensorRT-RTX."
        )
    return trt


def is_rtx() -> bool:
    return bool(library().__name__ == "tensorrt_rtx")


def version() -> str:
    return f"{'TensorRT-RTX' if is_rtx() else 'TensorRT'} {library().__version__}"


@contextmanager
def loading(exact_fp32: bool) -> Iterator[None]:
    """Around building and loading plans, one thread at a time.

    Whatever its builder flag says, TensorRT-RTX rounds FP32 operands to TF32's 11 bits unless the
    environment forbids it. And it loads a plan only under the setting that it was built with.
    """
    with _loading:
        ours = exact_fp32 and TF32 not in os.environ
        try:
            os.environ.update({TF32: "0"} if ours else {})
            yield
        finally:
            if ours:
                os.environ.pop(TF32, None)


def build_plan(
    graph: bytes | Path,
    profiles: Sequence[Mapping[str, Size]] = (),
    ranges: Sequence[Profile] = (),
    origin: Path | None = None,
) -> bytes:
    """Compile an ONNX graph. TensorRT-RTX needs no GPU for this.

    Each of `profiles` is a fixed shape, unless `ranges` widens it. The weights of a graph in bytes
    may lie beside the file `origin`.
    """
    trt = library()
    builder = _checked(trt.Builder(_logger()), "start")
    typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if typed is None else 1 << int(typed))
    parser = trt.OnnxParser(network, _logger())
    if isinstance(graph, Path):
        parsed = parser.parse_from_file(str(graph))
    else:
        parsed = parser.parse(graph, origin and str(origin))
    if not parsed:
        errors = map(parser.get_error, range(parser.num_errors))
        causes = {error.node_operator(): error.desc() for error in errors}
        _errors.lines = [
            f"It lacks the operator {name}, or this use of it ({cause})." if name else cause
            for name, cause in causes.items()
        ]
        _checked(False, PARSE)
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    config.max_aux_streams = 0  # a step is one chain of kernels
    if is_rtx() and not profiles:  # capturing needs it. With dynamic shapes, 1.6 would crash.
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    for index, sizes in enumerate(profiles):
        profile = builder.create_optimization_profile()
        for name, size in sizes.items():
            least, most = ranges[index][name] if ranges else (size, size)
            profile.set_shape(name, least, size, most)
        config.add_optimization_profile(profile)
    return bytes(_checked(builder.build_serialized_network(network, config), "build a plan"))


class Loaded:
    """A plan on the current GPU. In place of its bytes it may hold a caller's ICudaEngine."""

    def __init__(self, plan: Plan, ordinal: int) -> None:
        trt = library()
        self._runtime = None
        self._kernels: Any = None
        self._engine: Any = plan.engine
        if isinstance(plan.engine, bytes):
            self._runtime = runtime = _checked(trt.Runtime(_logger()), "start")
            self._engine = _checked(runtime.deserialize_cuda_engine(plan.engine), "load a plan")
        if not isinstance(self._engine, trt.ICudaEngine):
            raise TrtgenError(f"The engine is not from {version()}, which trtgen uses here.")
        self._configs: dict[bool, Any] = {}
        if is_rtx():
            self._configs[True] = config = self._runtime_config("EAGER")
            self._kernels = _runtime_cache(config, plan, ordinal)
            config.set_runtime_cache(self._kernels)
        self._contexts: list[Context] = []
        self._apart: list[Any] = []  # configs without the shared kernels

    @property
    def scratch_bytes(self) -> int:
        return int(self._engine.device_memory_size_v2)

    def tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The inputs and the outputs. An input's axis is dynamic if the profiles let it vary."""
        trt, engine, profiles = library(), self._engine, self.profiles()
        inputs, outputs = {}, {}
        for name in engine:
            dtype = DTYPES.get(engine.get_tensor_dtype(name).name)
            on_gpu = engine.get_tensor_location(name) == trt.TensorLocation.DEVICE
            formats = {engine.get_tensor_format(name, n) for n in range(len(profiles))}
            if not (dtype and on_gpu and formats == {trt.TensorFormat.LINEAR}):
                raise TrtgenError(
                    f"The engine's {name} is no plain array of a usual type on the GPU."
                )
            if name in profiles[0]:
                axes = zip(*(size for profile in profiles for size in profile[name]), strict=True)
                size = tuple(axis[0] if len(set(axis)) == 1 else DYNAMIC for axis in axes)
                inputs[name] = Tensor(np.dtype(dtype), size)
            else:
                outputs[name] = Tensor(np.dtype(dtype), tuple(engine.get_tensor_shape(name)))
        return inputs, outputs

    def profiles(self) -> list[Profile]:
        engine, limits = self._engine, self._engine.get_tensor_profile_shape
        inputs = [n for n in engine if engine.get_tensor_mode(n) == library().TensorIOMode.INPUT]
        return [
            {name: (tuple(limits(name, n)[0]), tuple(limits(name, n)[2])) for name in inputs}
            for n in range(engine.num_optimization_profiles)
        ]

    def context(self, specialised: bool = True, shares_kernels: bool = True) -> "Context":
        """TensorRT-RTX takes about a second to compile specialised kernels for a shape.

        Its fallback kernels are slower, and run any shape at once.
        """
        if is_rtx() and specialised not in self._configs:
            self._configs[False] = config = self._runtime_config("NONE")
            config.set_runtime_cache(self._kernels)
        config = self._configs.get(specialised, _user_managed())
        if is_rtx() and not shares_kernels:
            self._apart.append(config := self._runtime_config("NONE"))
        made = _checked(self._engine.create_execution_context(config), "use the GPU")
        self._contexts.append(Context(made, list(self._engine), self.scratch_bytes))
        return self._contexts[-1]

    def kernels(self) -> bytes:
        """Like all else here, this needs the GPU's context to be current."""
        return bytes((self._kernels and self._kernels.serialize()) or b"")

    def close(self) -> None:
        """Free TensorRT's objects, each before the ones that it was made from."""
        for context in self._contexts:
            context.close()
        self._configs.clear()
        self._apart.clear()
        self._kernels = self._engine = self._runtime = None

    def _runtime_config(self, specialisation: str) -> Any:
        trt, config = library(), self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(_user_managed())
        config.cuda_graph_strategy = trt.CudaGraphStrategy.DISABLED  # we capture our own
        strategy = getattr(trt.DynamicShapesKernelSpecializationStrategy, specialisation)
        config.dynamic_shapes_kernel_specialization_strategy = strategy
        return config


class Context:
    def __init__(self, context: Any, tensors: list[str], scratch_bytes: int) -> None:
        self._context, self._tensors, self._scratch_bytes = context, tensors, scratch_bytes

    def fix_shapes(self, profile: int, inputs: Mapping[str, Size], stream: int) -> None:
        """For a plan with dynamic shapes."""
        self.use_profile(profile, stream)
        self.reshape(inputs)
        self.sizes()  # an error, if the outputs' do not follow

    def use_profile(self, profile: int, stream: int) -> None:
        _checked(self._context.set_optimization_profile_async(profile, stream), "use a profile")

    def reshape(self, inputs: Mapping[str, Size]) -> None:
        for name, size in inputs.items():
            _checked(self._context.set_input_shape(name, size), f"give {name} the shape {size}")

    def sizes(self) -> dict[str, Size]:
        sizes = {name: self._context.get_tensor_shape(name) for name in self._tensors}
        known = all(size.__len__() >= 0 and min(size, default=0) >= 0 for size in sizes.values())
        _checked(known, "work out the shapes of the outputs from those of the inputs")
        return {name: tuple(size) for name, size in sizes.items()}

    def bind(self, address_of: Callable[[str], int], scratch: int) -> None:
        self._context.set_device_memory(scratch, self._scratch_bytes)
        for name in self._tensors:
            _checked(self._context.set_tensor_address(name, address_of(name)), f"bind {name}")

    def enqueue(self, stream: int) -> None:
        _checked(self._context.execute_async_v3(stream), "run a plan")

    def close(self) -> None:
        self._context = None


def _user_managed() -> Any:
    return library().ExecutionContextAllocationStrategy.USER_MANAGED


def _runtime_cache(config: Any, plan: Plan, ordinal: int) -> Any:
    """TensorRT-RTX never frees the kernels that it loads, so a process loads each set only once.

    Callers' engine objects bring no kernels, and share those that they compile.
    """
    if isinstance(plan.engine, bytes) and not plan.kernels:  # they will be saved with the plan
        return config.create_runtime_cache()
    if (key := (ordinal, hashlib.sha256(plan.kernels).digest())) not in _kept_kernels:
        made = config.create_runtime_cache()
        if plan.kernels:
            _checked(made.deserialize(plan.kernels), "reuse its compiled kernels")
        _kept_kernels[key] = made
    return _kept_kernels[key]


def _checked(result: Any, action: str) -> Any:
    lines, _errors.lines = getattr(_errors, "lines", []), []
    if result is None or result is False:
        raise Rejected(f"{version()} could not {action}: {' '.join(lines)}")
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
